"""Each causal LM class of transformers, tiny and random, against its own plain forward pass.

    python benchmarks/families.py [MODEL_TYPE ...]

Prints a line for each class, and then the counts of docs/models.md. A run over all classes also
writes docs/model-classes.csv. The exit code is 1 if any class is neither right nor refused.
Nothing is downloaded.
"""

import csv
import sys
import tempfile
import textwrap
import warnings
from collections import Counter
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tempbench.errors import InputError
from tempbench.lm.choosing import Chooser
from tempbench.lm.generation import Sampling, generate
from tempbench.lm.model import LanguageModel

TABLE = Path(__file__).parents[1] / "docs" / "model-classes.csv"
MOST_PARAMETERS = 20_000_000
LAYERS, STEPS, END = 4, 5, 1
PROMPTS = [[5, 40, 50, 60, 70, 80, 21, 22, 23, 24, 25], [5, 90, 17], [5, 90, 17]]
OPTIONS = [[30, 31, 32], [33], [30, 34]]
SIZES = {
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
    1: "attn_layer_offset eos_token_id n_group topk_group n_groups mamba_n_groups "
    "first_k_dense_replace n_shared_experts",
    2: "bos_token_id decoder_start_token_id num_experts_per_tok moe_topk moe_k top_k_experts "
    "attn_layer_period",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_blocks num_decoder_layers num_encoder_layers num_attention_heads n_head n_heads "
    "num_heads num_key_value_heads decoder_attention_heads encoder_attention_heads "
    "attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads index_n_heads rotary_dim zero_expert_num",
    8: "state_size mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads mamba_chunk_size "
    "chunk_size qk_rope_head_dim qk_nope_head_dim sliding_window hidden_size_per_layer_input",
    16: "head_dim dim_head kv_channels v_head_dim qk_head_dim kv_lora_rank q_lora_rank "
    "mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim index_head_dim "
    "global_head_dim d_head",
    64: "hidden_size n_embd d_model embed_dim emb_dim embedding_size embedding_dim lru_width "
    "word_embed_proj_dim attention_hidden_size moe_intermediate_size expert_ffn_hidden_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "shared_intermediate_size input_embedding_size output_embedding_size",
    128: "vocab_size vocab_size_per_layer_input intermediate_size ffn_dim ffn_hidden_size dff "
    "decoder_ffn_dim encoder_ffn_dim n_inner d_inner dim_ff mamba_d_ssm intermediate_size_mlp "
    "dense_intermediate_size mlp_intermediate_size",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
OWN_SIZES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "git": {"vision_config": {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 8}},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}
"""What a class needs besides, to be causal, to mix its kinds of layer, or to build at all."""


def small_settings(config: Any) -> dict[str, Any]:
    """Settings that shrink a default config and keep each kind of layer that it has."""
    settings: dict[str, Any] = {}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in config.to_dict().items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = {"model_type": part.model_type} | small_settings(part)
        elif isinstance(value, list) and len(value) == depth:
            kinds = [SMALL[name]] if name in SMALL else {str(v): v for v in value}.values()
            settings[name] = list(islice(cycle(kinds), LAYERS))
        elif name in SMALL:
            settings[name] = SMALL[name]
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    return settings | OWN_SIZES.get(config.model_type, {})


def save(kind: str, folder: str) -> None:
    """Save a tiny model of this type, with noise on every weight so that none is without effect."""
    settings = small_settings(transformers.AutoConfig.for_model(kind))
    config = transformers.AutoConfig.for_model(kind, **settings)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight += 0.1 * torch.randn_like(weight)
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError("it is saved under another type than its checkpoints have")
    model.eval()(torch.tensor(PROMPTS[:1]), use_cache=False)
    model.save_pretrained(folder)


def close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and (found - expected).norm() <= 1e-3 * expected.norm()


def faults(lm: LanguageModel, layers: bool) -> list[str]:
    """Which results differ from those of one text at a time, with no cache and no padding."""

    def plain(ids: list[int], **options: Any) -> Any:
        batch = torch.tensor([ids], device=lm.device)
        return lm.model(batch, attention_mask=torch.ones_like(batch), use_cache=False, **options)

    wrong = set()
    made = generate(lm, PROMPTS, [0] * len(PROMPTS), Sampling(STEPS, temperature=0))
    for row, prompt in enumerate(PROMPTS[:2]):
        if layers:
            captured = lm.capture(PROMPTS, [1])[0][row, : len(prompt)]
            states = plain(prompt, output_hidden_states=True).hidden_states
            if not any(close(captured, state[0]) for state in states[1:3]):
                wrong.add("activations")
        ids = list(prompt)
        for _ in range(STEPS):
            if (token := int(plain(ids).logits[0, -1].argmax())) == END:
                break
            ids.append(token)
        if made[row] != ids[len(prompt) :] or made[1] != made[2]:
            wrong.add("text")
    scores = Chooser(lm, PROMPTS[0]).log_likelihoods(OPTIONS)
    for option, score in zip(OPTIONS, scores, strict=True):
        steps = range(len(option))
        logits = [plain(PROMPTS[0] + option[:n]).logits[0, -1] for n in steps]
        if not close(score, torch.stack(logits).log_softmax(1)[steps, option].sum()):
            wrong.add("choices")
    return sorted(wrong)


def layers_refused(lm: LanguageModel) -> str:
    """The message that refuses the model's layers, if any. A refusal of all of it is raised."""
    _ = lm.model
    try:
        _ = lm.blocks
    except InputError as error:
        return str(error)
    return ""


@torch.no_grad()
def outcome(kind: str) -> tuple[str, str]:
    """What becomes of a model type, and the details."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            save(kind, folder)
        except Exception as error:
            return "Not built", repr(error)
        try:
            lm = LanguageModel(folder)
            vars(lm)["tokenizer"] = SimpleNamespace(eos_token_id=END)
            refused = layers_refused(lm)
            wrong = faults(lm, layers=not refused)
        except InputError as error:
            return "Refused", str(error).replace(folder, kind)
        except Exception as error:
            return "Wrong", repr(error)
    if wrong:
        return "Wrong", ", ".join(wrong)
    if refused:
        return "Text and choices right, layers refused", refused.replace(folder, kind)
    plain = " and ".join(use for use, works in lm.cache_trials.items() if not works)
    return f"Right, {plain} without the cache" if plain else "Right", ""


def main() -> None:
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some classes look for kernels on the Hub
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    outcomes = {}
    for kind in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        result, details = outcome(kind)
        outcomes[kind] = result
        print(f"{kind}: {result}. {textwrap.shorten(details, 200)}", flush=True)
    for result, count in Counter(outcomes.values()).most_common():
        print(f"{count:4} {result}")
    if not sys.argv[1:]:
        with TABLE.open("w", newline="") as file:
            rows = [("model_type", "outcome"), *outcomes.items()]
            csv.writer(file, lineterminator="\n").writerows(rows)
    sys.exit("Wrong" in outcomes.values())


if __name__ == "__main__":
    main()
