"""dictionary_learning, and so SAEBench's baselines: `ae.pt` beside `config.json`."""

from pathlib import Path

from torch import Tensor

from tempbench.errors import require
from tempbench.formats.common import (
    Fields,
    Foreign,
    Weights,
    assemble,
    layer_of,
    load_weights,
    ungated,
)

_DECODER_BIAS = {
    "AutoEncoder": "bias",
    "AutoEncoderTopK": "b_dec",
    "BatchTopKSAE": "b_dec",
    "GatedAutoEncoder": "decoder_bias",
    "MatryoshkaBatchTopKSAE": None,
    "JumpReluAutoEncoder": None,
}
"""Each class, with its name for b_dec if it is built from `nn.Linear` layers."""


def _tensors(weights: Weights, kind: str, width: int, d_sae: int) -> dict[str, Tensor]:
    if bias := _DECODER_BIAS[kind]:
        tensors = {
            "W_enc": weights.take("encoder.weight", d_sae, width),
            "W_dec": weights.take("decoder.weight", width, d_sae).T,
            "b_dec": weights.take(bias, width),
        }
        if kind == "GatedAutoEncoder":
            gate = (weights.take(name, d_sae) for name in ("r_mag", "mag_bias", "gate_bias"))
            return tensors | ungated(tensors["W_enc"], *gate)
        tensors["b_enc"] = weights.take("encoder.bias", d_sae)
    else:
        tensors = weights.usual(width, d_sae)
    if kind == "JumpReluAutoEncoder":
        tensors["threshold"] = weights.take("threshold", d_sae)
    elif "BatchTopK" in kind:
        tensors["threshold"] = weights.take("threshold")
        require(
            tensors["threshold"] >= 0,
            f"{weights.path} stopped training before it had a threshold, so its codes would "
            "depend on their batch. Train it past threshold_start_step.",
        )
    for unused in ("k", "threshold", "group_sizes"):
        weights.left.pop(unused, None)
    return tensors


def read(path: Path) -> Foreign:
    """The dictionary whose `ae.pt` is at this path."""
    cfg = Fields.load(path.with_name("config.json"))
    trainer = cfg.part("trainer")
    kind = trainer.get("dict_class", str)
    require(
        kind in _DECODER_BIAS,
        f"{cfg.path} has the dict_class {kind}; TempBench reads {', '.join(_DECODER_BIAS)}.",
    )
    layer_of(trainer.maybe("submodule_name", str), path)  # refuses a site inside a block
    cfg.part("buffer").expect("io", "out", "TempBench reads only the output of a block.")
    state = load_weights(path)
    # The backup of an interrupted run was trained on activations divided by this factor.
    factor = 1.0
    if isinstance(state.get("ae"), dict):
        state, factor = state["ae"], float(state.get("norm_factor") or 1)
    weights = Weights(path, state)
    k = trainer.get("k", int) if kind == "AutoEncoderTopK" else None
    if k and "k" in state:
        saved = int(weights.take("k"))
        require(saved == k, f"{path} has k {saved}, but its config has {k}. Make them agree.")
    sizes = trainer.get("activation_dim", int), trainer.get("dict_size", int)
    tensors = _tensors(weights, kind, *sizes)
    weights.finish()
    tensors |= {name: t * factor for name, t in tensors.items() if t.ndim < 2}
    dictionary = assemble(tensors, k, subtract_bias=kind != "JumpReluAutoEncoder")
    model, layer = trainer.maybe("lm_name", str), trainer.maybe("layer", int)
    return Foreign(dictionary, "dictionary_learning", path, model, layer)
