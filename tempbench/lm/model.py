"""A Hugging Face causal language model, with hooks on its residual stream."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tempbench.devices import default_device, make_room
from tempbench.errors import InputError, require
from tempbench.lm.source import Source

SMALL_MODEL = 1e9
"""Parameters. Small models can be far off in half precision: pythia-70m's logits are."""


class _Captured(Exception):
    """Ends a forward pass once the last wanted layer has run."""


class LanguageModel:
    """Layer L is the output of block L, counted from 0. The weights load when they are needed.

    `dtype="auto"` is float32, except that on a GPU a large model keeps its checkpoint's dtype.
    """

    def __init__(self, source: Source, adapter: Source | None = None, dtype: str = "auto") -> None:
        self.source, self.adapter, self.device = source, adapter, default_device()
        self.dtype = dtype
        config = self._load(transformers.AutoConfig)
        require(
            type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            f"{source.name} is a {config.model_type} model, not a causal language model.",
        )
        text = config.get_text_config()
        self.d: int = text.hidden_size
        self.n_layers: int = text.num_hidden_layers
        self.max_positions: int | None = getattr(text, "max_position_embeddings", None)

    def _load(self, kind: Any, **options: Any) -> Any:
        name, revision = self.source.name, self.source.hub_revision
        try:
            return kind.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load {name}: {error}") from error

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._load(transformers.AutoTokenizer)
        # Given a folder with no tokenizer files, transformers makes an empty tokenizer.
        require(
            len(tokenizer) > len(tokenizer.all_special_ids),
            f"{self.source.name} holds no tokenizer. Save one beside the model.",
        )
        return tokenizer

    @cached_property
    def model(self) -> Any:
        make_room(lambda: [vars(self).pop(name, None) for name in ("model", "_blocks")])
        wide = self.device.type == "cpu" or 12 * self.n_layers * self.d**2 < SMALL_MODEL
        dtype = "float32" if self.dtype == "auto" and wide else self.dtype
        model, report = self._load(
            transformers.AutoModelForCausalLM, dtype=dtype, output_loading_info=True
        )
        missing = sorted(report["missing_keys"])
        require(not missing, f"{self.source.name} lacks weights such as {missing[:3]}.")
        model = self._adapted(model, self.adapter) if self.adapter else model
        return model.to(self.device).eval().requires_grad_(False)

    def _adapted(self, model: Any, adapter: Source) -> Any:
        from peft import PeftModel

        try:
            tuned = PeftModel.from_pretrained(model, adapter.name, revision=adapter.hub_revision)
            require(
                not tuned.active_peft_config.is_prompt_learning,
                f"{adapter.name} adds virtual tokens. Give an adapter that changes weights.",
            )
            # Merging into half-precision weights would round a small update away.
            exact = model.dtype == torch.float32
            return tuned.merge_and_unload() if exact else tuned.get_base_model()
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"The adapter {adapter.name} does not fit {self.source.name}: {cause}"
            ) from error

    @cached_property
    def _blocks(self) -> nn.ModuleList:
        lists = (m for m in self.model.get_decoder().modules() if isinstance(m, nn.ModuleList))
        return next(blocks for blocks in lists if len(blocks) == self.n_layers)

    def check(self, layers: Sequence[int], context: int) -> None:
        name = self.source.name
        for layer in (layers[0], layers[-1]):
            require(
                0 <= layer < self.n_layers,
                f"{name} has layers 0 to {self.n_layers - 1}, so there is no layer {layer}. "
                "Choose another --layer.",
            )
        require(
            context <= (self.max_positions or context),
            f"{name} reads at most {self.max_positions} positions. Lower the context of {context}.",
        )

    @contextmanager
    def editing(self, layer: int, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Pass the layer's output (batch, positions, d) through `edit` in every forward pass."""

        def hook(_block: nn.Module, _inputs: object, output: Any) -> Any:
            return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)

        with self._blocks[layer].register_forward_hook(hook, prepend=True):
            yield

    @torch.no_grad()
    def capture(self, sequences: Sequence[Sequence[int]], layers: Sequence[int]) -> list[Tensor]:
        """Each layer's output (batch, longest, d). Shorter sequences end in filler.

        Padding goes on the right, where a causal model cannot see it.
        """
        tensors = [torch.tensor(ids) for ids in sequences]
        ids = nn.utils.rnn.pad_sequence(tensors, batch_first=True).to(self.device)
        found: dict[int, Tensor] = {}

        def keep(layer: int, hidden: Tensor) -> Tensor:
            if layer == max(layers):
                found[layer] = hidden
                raise _Captured
            found[layer] = hidden.clone()  # the next block may add to it in place
            return hidden

        with ExitStack() as hooks, suppress(_Captured):
            for layer in layers:
                hooks.enter_context(self.editing(layer, partial(keep, layer)))
            self.model(ids, attention_mask=torch.ones_like(ids), use_cache=False)
        return [found[layer] for layer in layers]

    @torch.no_grad()
    def log_probs(
        self, ids: Tensor, layer: int, replacements: Sequence[Tensor], where: Tensor
    ) -> list[Tensor]:
        """Next-token log-probabilities (chosen positions, vocabulary), untouched and then edited.

        `where` (n,) chooses among the last n positions of `ids`. In each edit, a
        replacement (n, d) stands in for the layer's output there.
        """
        chosen = where.nonzero()[:, 0].to(self.device)
        positions = chosen + len(ids) - len(where)

        def splice(hidden: Tensor) -> Tensor:
            hidden[1:, positions] = torch.stack(list(replacements)).to(hidden)[:, chosen]
            return hidden

        ids = ids.long().expand(1 + len(replacements), -1).to(self.device)
        with self.editing(layer, splice):
            output = self.model(
                ids, attention_mask=torch.ones_like(ids), use_cache=False, logits_to_keep=positions
            )
        logits: Tensor = output.logits
        if logits.shape[1] != len(positions):  # some models ignore logits_to_keep
            logits = logits[:, positions]
        return [row.log_softmax(-1, dtype=torch.float32) for row in logits]
