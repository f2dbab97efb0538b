"""From a text or a conversation to the token sequences that a model reads."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from tempbench.errors import InputError, require

Messages = list[dict[str, str]]


class Tokens(NamedTuple):
    ids: list[int]
    spans: list[tuple[int, int]]
    """Each token's characters in the text; empty for a BOS that was added."""


def render_chat(tokenizer: Any, messages: Messages, for_reply: bool = False) -> str:
    """A conversation as text, by the chat template. `for_reply` opens the assistant's turn."""
    require(
        tokenizer.chat_template,
        f"{tokenizer.name_or_path} has no chat template. Use a chat model, or plain text.",
    )
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=for_reply
        )
    except TemplateError as error:
        raise InputError(f"The chat template refuses a conversation: {error}") from error
    return str(text)


def tokenize(tokenizer: Any, text: str, templated: bool = False) -> Tokens:
    """The whole text, opened by exactly one BOS if the tokenizer has one.

    Only a text from the chat template can hold special tokens. In any other, "<|endoftext|>" is
    just those characters.
    """
    encoding = tokenizer(
        text,
        add_special_tokens=False,
        split_special_tokens=not templated,
        return_offsets_mapping=True,
        verbose=False,
    )
    ids, spans, bos = encoding["input_ids"], encoding["offset_mapping"], tokenizer.bos_token_id
    if bos is None or ids[:1] == [bos]:
        return Tokens(ids, spans)
    return Tokens([bos, *ids], [(0, 0), *spans])


def pieces(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token's text. A character that takes several tokens goes to the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, i) or "" for i in ids]


def chunks(tokens: Tokens, context: int, has_bos: bool) -> Iterator[Tokens]:
    """Disjoint pieces of 2 to `context` tokens. With a BOS, each piece starts with it."""
    lead = int(has_bos)
    for start in range(lead, len(tokens.ids), context - lead):
        piece = slice(start, start + context - lead)
        ids = tokens.ids[:lead] + tokens.ids[piece]
        if len(ids) > 1:
            yield Tokens(ids, tokens.spans[:lead] + tokens.spans[piece])
