"""The dictionaries of `ideas.py` against per-token SAEs of the same size, tokens and seeds.

python benchmarks/rivalry.py corpus.jsonl ag_news.jsonl
python benchmarks/rivalry.py corpus.jsonl ag_news.jsonl --test folded conv --seeds 1 2 3

Choose by the first, which shows only validation scores. The second shows the test split's verdicts.
"""

import argparse
from typing import Any

from ideas import IDEAS

import tempbench

RIVALS: dict[str, tuple[Any, dict[str, Any]]] = {
    "topk": ("topk", {}),
    "matryoshka": ("matryoshka", {"clip_norm": 2.0}),  # as every other has it
}
SIZES: dict[str, Any] = {
    "d_sae": 1024,
    "steps": 1500,
    "batch_size": 512,
    "lr": 1e-3,
    "warmup_steps": 100,
}
VALIDATION = """
SELECT data, run, control, round(validation, 3) AS validation FROM headline_scores
WHERE task IS NULL AND run IS NOT NULL AND (control IS NULL OR control = 'best') ORDER BY ALL
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("topics", help="AG News, with the columns text and label_name")
    parser.add_argument("--test", nargs="+", choices=IDEAS, help="the ideas that were chosen")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--model", default="pythia-70m-deduped")
    parser.add_argument("--layer", type=int, default=3)
    parser.add_argument("--sequences", type=int, default=3600)
    given = parser.parse_args()

    bench = tempbench.Bench()
    cache = bench.cache(
        given.model, layer=given.layer, data=given.corpus, sequences=given.sequences, held_out=0.2
    )
    runs = []
    for name in (*RIVALS, *(given.test or IDEAS)):
        arch, own = (RIVALS | IDEAS)[name]
        named: dict[str, Any] = {} if isinstance(arch, str) else {"name": name}
        for seed in given.seeds:
            runs.append(
                bench.train(arch, cache=cache, seed=seed, preset="tuned", **named, **SIZES | own)
            )
    topics = {"data": given.topics, "label_column": "label_name", "documents": 1500}
    for labels in ({}, topics):
        scored = bench.eval("tokens", runs, windows=[4, 32], **labels)
        if given.test:
            print(scored, flush=True)
    if not given.test:
        print(bench.sql_table(VALIDATION))


if __name__ == "__main__":
    main()
