"""`steer prompt`: one feature's effect on one prompt, beside zero and a random direction."""

from dataclasses import dataclass

from stages.eval.suite import Run
from stages.steer.rounds import RANDOM, Directions, Writer, WriterConfig, check_magnitudes
from stages.table import Table
from tempbench.errors import require, require_positive
from tempbench.lm.directions import Mode
from tempbench.lm.generation import Sampling


@dataclass(frozen=True, kw_only=True)
class PromptConfig(WriterConfig):
    feature: int
    prompt: str
    magnitudes: tuple[float, ...] = (-0.5, 0.25, 0.5, 1.0)
    """In units of the layer's median residual norm, over the cache that the run was trained on."""
    mode: Mode = "V0"
    max_tokens: int = 48
    temperature: float = 0.0
    chat: bool = True
    """Put the prompt in the chat template, if the model has one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_tokens")
        require_positive(self, "temperature", or_zero=True)
        require(self.prompt.strip(), "--prompt is empty.")
        require(self.prompt.encode(errors="replace").decode() == self.prompt, "Give UTF-8 text.")
        if any(self.magnitudes):
            check_magnitudes("--magnitudes", self.magnitudes)


def steer_prompt(run: Run, config: PromptConfig) -> Table:
    c, facts, layer = config, run.cache.facts, run.config.layer
    require(
        0 <= c.feature < run.config.n_latents,
        f"{run.work.name} has features 0 to {run.config.n_latents - 1}, not {c.feature}.",
    )
    median = facts["median_norms"][facts["layers"].index(layer)]
    writer = Writer(run.store, "prompt", c, run)
    plain = writer.row("prompt", c.prompt, c.chat)._replace(feature=c.feature)
    own = [plain._replace(magnitude=magnitude) for magnitude in c.magnitudes if magnitude]
    rows = [plain, *own, *(row._replace(feature=0, control=RANDOM) for row in own)]
    sampling = Sampling(c.max_tokens, c.temperature)
    made = writer.round("prompt", rows, sampling, Directions(run, median, c.mode))
    lines = [
        [row.control or (f"feature {c.feature}" if row.magnitude else "none"), row.magnitude, text]
        for row, text, _ in made
    ]
    note = f"Magnitude 1 adds a vector of norm {median:.4g}, the median at layer {layer}."
    return Table(["direction", "magnitude", "text"], lines, f"{run.work.name}: {c.prompt}", [note])
