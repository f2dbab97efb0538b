"""`eval core`: reconstruction, sparsity, and the model's loss with the dictionary spliced in."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from stages.eval.suite import Run, Score, Suite, outcome
from stages.inputs.models import recorded_model
from stages.jobs.progress import bar
from store import Outcome
from tempbench.activations.cache import Row
from tempbench.errors import require, require_positive
from tempbench.lm.model import LanguageModel
from tempbench.metrics.reconstruction import Unexplained, cross_entropy, kl_divergence

LONGEST_WINDOW = 20


@dataclass(frozen=True, kw_only=True)
class CoreConfig:
    sequences: int | None = None
    """Held-out sequences to score; by default all."""
    first_position: int | None = None
    """The splice starts at this position for every run, so no window may be longer.

    By default 20, the paper's longest window, or half the context if that is less.
    """

    def __post_init__(self) -> None:
        require_positive(self, "sequences", "first_position")


def _losses(
    lm: LanguageModel, layer: int, row: Row, x_hat: Tensor, real: Tensor
) -> dict[str, float]:
    """Summed losses when x_hat (n, d) replaces the last n positions that have a next token."""
    ids = torch.cat([torch.tensor([row.first_id]), row.token_ids])
    log_probs = lm.log_probs(ids[:-1], layer, [x_hat, torch.zeros_like(x_hat)], real)
    clean, spliced, ablated = log_probs
    targets = ids[-len(x_hat) :][real].to(clean.device)
    return {
        "ce_clean": cross_entropy(clean, targets),
        "ce_spliced": cross_entropy(spliced, targets),
        "ce_ablated": cross_entropy(ablated, targets),
        "kl": kl_divergence(clean, spliced),
        "positions": len(targets),
    }


class Core(Suite[CoreConfig]):
    version = 1
    config_type = CoreConfig

    def _first_position(self, run: Run) -> int:
        usual: int = min(LONGEST_WINDOW, (run.cache.facts["positions"] + 1) // 2)
        return self.config.first_position or usual

    def skip_reason(self, run: Run) -> str | None:
        first, window = self._first_position(run), run.config.window
        if run.cache.facts["model"] and window > first:
            return (
                f"Its window of {window} is not full at position {first}, where the splice starts. "
                f"Add --set first_position={window}, for every run that you compare."
            )
        return None

    def prepare(self, run: Run) -> None:
        run.activations()
        if run.cache.facts["model"]:
            _ = recorded_model(run.cache.facts).model

    def score(self, run: Run) -> Outcome:
        dictionary, cache, c = run.dictionary(), run.activations(), run.config
        lm = recorded_model(run.cache.facts) if run.cache.facts["model"] else None
        first, bos = self._first_position(run), cache.manifest.bos_id
        everything, inliers = Unexplained(), Unexplained()
        fired = torch.zeros(c.n_latents, dtype=torch.bool, device=dictionary.device)
        active: Counter[str] = Counter()
        losses: Counter[str] = Counter()

        count = min(self.config.sequences or cache.manifest.held_out, cache.manifest.held_out)
        for row in bar(run.work.name, count, "sequences", islice(cache.rows(held_out=True), count)):
            if len(row.x) < c.window:
                continue
            x = row.x.to(dictionary.device)
            is_bos = row.token_ids == (-1 if bos is None else bos)
            real, inlier = (
                ~flags.unfold(0, c.window, 1).any(1).to(x.device)
                for flags in (is_bos, is_bos | row.outliers)
            )
            codes, x_hat, novel = dictionary.reconstruct(x)
            everything.add(dictionary.windows(x)[real], x_hat[real])
            inliers.add(dictionary.windows(x)[inlier], x_hat[inlier])
            fired |= codes.where(real[codes.rows]).fired()
            for name, part in (("l0", codes), ("l0_novel", novel)):
                if part is not None:
                    active[name] += int(real[part.rows].sum())
            # Stored token i is at position i + 1, and window w ends at stored token w + window − 1.
            if lm and len(x) > first:
                own = x_hat[first - c.window : -1, c.own_slot]
                losses.update(_losses(lm, c.layer, row, own, ~is_bos[first - 1 : -1]))

        require(everything.count, f"No held-out sequence holds a window of {c.window} tokens.")
        scores = {
            "fvu": everything.fraction(),
            "fvu_inliers": inliers.fraction(),
            **{name: total / everything.count / c.slots for name, total in active.items()},
            "dead_fraction": 1 - fired.double().mean().item(),
        }
        positions = losses.pop("positions", 0)
        if lm:
            require(
                positions,
                f"No held-out sequence goes past position {first}, where the splice starts. "
                "Lower it with --set first_position=N.",
            )
            scores |= {name: total / positions for name, total in losses.items()}
            gap = scores["ce_ablated"] - scores["ce_clean"]
            recovered = scores["ce_ablated"] - scores["ce_spliced"]
            scores["ce_recovered"] = recovered / gap if gap else float("nan")
        return outcome(
            (Score(*pair) for pair in scores.items()),
            windows=everything.count,
            inlier_windows=inliers.count,
            spliced_positions=positions,
        )
