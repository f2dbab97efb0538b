"""The scores of a run's explanations: MiniLM, UMAP, HDBSCAN, and the metrics of G.5."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stages import descriptions
from stages.inputs.evaluations import outcome
from stages.jobs.graph import Job
from stages.settings import Settings, as_text, make_key, make_name
from store import Outcome, Request, Running, Work
from store.metadata import EvaluationMetadata, ExplanationMetadata
from tempbench.evals.features import DESCRIPTION
from tempbench.evals.suite import Result, Score
from tempbench.lm.source import locate
from tempbench.metrics import clusters as metrics
from tempbench.progress import log

VERSION = 1
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class _Placed(NamedTuple):
    feature: int
    x: float
    y: float
    cluster: int | None
    label: str | None


@dataclass
class _Clustered(Result):
    cluster_rows: list[_Placed] = field(default_factory=list)


def _score(explained: Mapping[int, str], asked: int) -> Result:
    texts = list(explained.values())
    scores = [
        Score("explained", len(texts)),
        Score("unexplained", asked - len(texts)),
        Score("temporal_fraction", metrics.temporal_fraction(texts)),
    ]
    if len(texts) < metrics.FEWEST:
        log.info("%d explanations are too few to cluster; it takes %d.", len(texts), metrics.FEWEST)
        return Result([*scores, Score("silhouette", math.nan), Score("cohesion", math.nan)])
    log.info("Clustering %d explanations. UMAP takes a minute or two to compile.", len(texts))
    embeddings = metrics.embed(texts, source := locate(EMBEDDER))
    clusters = metrics.cluster(points := metrics.project(embeddings))
    labels = metrics.lexical_labels(texts, clusters)
    scores += [
        Score("silhouette", metrics.silhouette(points, clusters)),
        Score("cohesion", metrics.cohesion(embeddings, clusters)),
        Score("clusters", len(labels)),
        Score("noise_fraction", (clusters == metrics.NOISE).mean()),
    ]
    rows = [
        _Placed(feature, x, y, c if c in labels else None, labels.get(c))
        for feature, (x, y), c in zip(explained, points.tolist(), clusters.tolist(), strict=True)
    ]
    details = {"embedder": [source.name, source.revision]}
    return _Clustered(scores, details=details, cluster_rows=rows)


def clustering_job(
    source: Work[EvaluationMetadata],
    explanation: Work[ExplanationMetadata],
    explained: Mapping[int, str],
    settings: Settings,
) -> Job[EvaluationMetadata]:
    """The job that scores the explanations of the features in the evaluation `source`.

    It supersedes any earlier one with the same judge and settings.
    """
    features, made = source.metadata, explanation.metadata
    protocol = make_key("clusters", VERSION, features.protocol, made.method, settings)
    key = make_key("eval", protocol, explanation.key)
    metadata = replace(
        features,
        judge=made.judge,
        settings=f"{features.settings} {as_text(settings)}".strip(),
        protocol=protocol,
        question=make_key("clusters", features.question, made.judge, settings),
        details={},
    )

    def score(running: Running) -> Outcome:
        descriptions.record(running.store, DESCRIPTION)
        return outcome(metadata, _score(explained, made.asked))

    name = make_name(key, "clusters", source.default_name)
    request = Request(key, name, metadata, config=settings, inputs=[explanation.key, made.run])
    return Job(request, score)
