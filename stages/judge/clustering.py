"""The scores of a run's explanations: MiniLM, UMAP, HDBSCAN, and the metrics of G.5."""

import math
from collections.abc import Mapping

from stages.eval.suite import Score, outcome
from stages.jobs.graph import Job
from stages.settings import Settings, as_text, make_key, make_name
from store import Outcome, Request, Running, Work
from tempbench.lm.source import locate
from tempbench.metrics import clusters as metrics
from tempbench.progress import log

VERSION = 1
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def _outcome(explained: Mapping[int, str], asked: int) -> Outcome:
    texts, rows = list(explained.values()), []
    scores = {
        "explained": len(texts),
        "unexplained": asked - len(texts),
        "temporal_fraction": metrics.temporal_fraction(texts),
        "silhouette": math.nan,
        "cohesion": math.nan,
    }
    if len(texts) < metrics.FEWEST:
        log.info("%d explanations are too few to cluster; it takes %d.", len(texts), metrics.FEWEST)
        return outcome(Score(*pair) for pair in scores.items())
    log.info("Clustering %d explanations. UMAP takes a minute or two to compile.", len(texts))
    embeddings = metrics.embed(texts, source := locate(EMBEDDER))
    clusters = metrics.cluster(points := metrics.project(embeddings))
    labels = metrics.lexical_labels(texts, clusters)
    scores |= {
        "silhouette": metrics.silhouette(points, clusters),
        "cohesion": metrics.cohesion(embeddings, clusters),
        "clusters": len(labels),
        "noise_fraction": (clusters == metrics.NOISE).mean(),
    }
    rows = [
        {
            "feature": j,
            "x": x,
            "y": y,
            "cluster": c if c in labels else None,
            "label": labels.get(c),
        }
        for j, (x, y), c in zip(explained, points.tolist(), clusters.tolist(), strict=True)
    ]
    listed = (Score(*pair) for pair in scores.items())
    return outcome(listed, {"cluster_rows": rows}, embedder=[source.name, source.revision])


def scoring(
    survey: Work, explaining: Work, explained: Mapping[int, str], settings: Settings
) -> Job:
    """More explanations from the same judge and settings supersede fewer."""
    about, made = survey.facts, explaining.facts
    protocol = make_key("clusters", VERSION, about["protocol"], made["method"], settings)
    key = make_key("eval", protocol, explaining.key)
    facts = {name: about[name] for name in ("suite", "run", "cache", "layer", "data", "model")}
    request = Request(
        key=key,
        kind="evaluation",
        default_name=make_name(key, "clusters", survey.default_name),
        has_folder=False,
        config=settings,
        facts=facts
        | {
            "judge": made["judge"],
            "settings": f"{about['settings']} {as_text(settings)}".strip(),
            "protocol": protocol,
            "question": make_key("clusters", about["question"], made["judge"], settings),
        },
        inputs=[explaining.key, about["run"]],
    )

    def action(running: Running) -> Outcome:
        return _outcome(explained, made["asked"])

    return Job(request, action)
