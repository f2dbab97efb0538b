"""EleutherAI's sparsify: `cfg.json` beside `sae.safetensors`, in a folder named for its hook."""

import re
from pathlib import Path

from tempbench.dictionaries import Dictionary
from tempbench.dictionaries.portable import as_portable
from tempbench.errors import require
from tempbench.formats.common import (
    OWN_KEY,
    Converted,
    Fields,
    Foreign,
    Origin,
    Weights,
    assemble,
    layer_of,
    load_weights,
    own_metadata,
)

WEIGHTS = "sae.safetensors"


def read(path: Path) -> Foreign:
    """The dictionary whose weights file is at this path."""
    cfg = Fields.load(path.with_name("cfg.json"))
    cfg.expect("transcode", False, "A transcoder predicts other activations than it reads.")
    cfg.expect("skip_connection", False, "Its output does not come from its latents alone.")
    cfg.expect("activation", "topk", "TempBench has no such selection rule.")
    cfg.expect("signed", False, "TempBench's codes are never negative.")
    # With several seeds, each has a folder inside the hook's.
    hook = path.parents[1] if re.fullmatch(r"seed\d+", path.parent.name) else path.parent
    own = cfg.part(OWN_KEY)
    width = cfg.get("d_in", int)
    layer = own.get("layer", int) if own.values else layer_of(hook.name, path)
    d_sae = cfg.get("num_latents", int, 0) or width * cfg.get("expansion_factor", int)
    weights = Weights(path, load_weights(path))
    tensors = {
        "W_enc": weights.take("encoder.weight", d_sae, width),
        "b_enc": weights.take("encoder.bias", d_sae),
        "W_dec": weights.take("W_dec", d_sae, width),
        "b_dec": weights.take("b_dec", width),
    }
    weights.finish()
    model = own.maybe("model", str)
    if not own.values and layer is not None:
        model = Fields.load(hook.with_name("config.json"), needed=False).maybe("model", str)
    dictionary = assemble(tensors, cfg.get("k", int), True, own)
    return Foreign(dictionary, "sparsify", path, model, layer, smoke=own.get("smoke", bool, False))


def convert(dictionary: Dictionary, origin: Origin) -> Converted:
    """The config and the tensors that give the same codes in this tool."""
    sae = as_portable(dictionary, "sparsify")
    c = sae.config
    require(
        c.selection == "topk",
        "This dictionary keeps the latents above a threshold, and sparsify keeps a fixed number, "
        "so the codes would change. Export it --to saelens.",
    )
    require(
        not c.centred,
        "This dictionary reads centred activations, which sparsify cannot be told. Export it "
        "--to saelens.",
    )
    config = {
        "d_in": c.slots * c.d_in,
        "num_latents": c.d_sae,
        "k": c.budget,
        "activation": "topk",
        "normalize_decoder": bool((sae.W_dec.norm(dim=1) - 1).abs().max() < 1e-3),
        OWN_KEY: own_metadata(c, origin),
    }
    # sparsify always subtracts b_dec from its input, which the encoder's bias can undo.
    b_enc = sae.b_enc if c.subtract_bias else sae.b_enc + sae.W_enc @ sae.b_dec
    encoder = {"encoder.weight": sae.W_enc, "encoder.bias": b_enc}
    return config, encoder | {"W_dec": sae.W_dec, "b_dec": sae.b_dec}
