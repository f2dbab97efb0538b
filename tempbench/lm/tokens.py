"""From a text or a conversation to the token sequences that a model reads."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from tempbench.errors import InputError, require

Messages = list[dict[str, str]]
TEMPLATE_DATE = datetime(2024, 7, 26)
"""What a chat template is told when it asks for today, so that a key always has one content."""


class Tokens(NamedTuple):
    ids: list[int]
    spans: list[tuple[int, int]]
    """Each token's characters in the text; empty for a BOS that was added."""


def _dated(template: str, model: str) -> str:
    """The template, with `TEMPLATE_DATE` written in place of each call for today's date."""
    call = r"""strftime_now\(\s*(("|').*?\2)\s*\)"""
    template = re.sub(call, lambda found: TEMPLATE_DATE.strftime(found[1]), template)
    require(
        "strftime_now(" not in template,
        f"The chat template of {model} asks for today's date in a computed format, so its tokens "
        "would change from day to day. Write a date into a copy of the template.",
    )
    return template


def render_chat(tokenizer: Any, messages: Messages, for_reply: bool = False) -> str:
    """A conversation as text, by the chat template. `for_reply` opens the assistant's turn."""
    require(
        tokenizer.chat_template,
        f"{tokenizer.name_or_path} has no chat template. Use a chat model, or plain text.",
    )
    try:
        text = tokenizer.apply_chat_template(
            messages,
            chat_template=_dated(tokenizer.get_chat_template(), tokenizer.name_or_path),
            tokenize=False,
            add_generation_prompt=for_reply,
        )
    except TemplateError as error:
        raise InputError(f"The chat template refuses a conversation: {error}") from error
    return str(text)


def _encode(tokenizer: Any, text: str, templated: bool, limit: int | None) -> Tokens:
    encoding = tokenizer(
        text,
        add_special_tokens=False,
        split_special_tokens=not templated,
        return_offsets_mapping=True,
        verbose=False,
    )
    ids, spans, bos = encoding["input_ids"], encoding["offset_mapping"], tokenizer.bos_token_id
    if not templated and bos is not None and ids[:1] != [bos]:
        ids, spans = [bos, *ids], [(0, 0), *spans]
    return Tokens(ids[:limit], spans[:limit])


def tokenize(
    tokenizer: Any, text: str, templated: bool = False, limit: int | None = None
) -> Tokens:
    """A text's tokens, or the first `limit` of them.

    A text from the chat template gets the template's own special tokens and no others. Any other
    opens with BOS if the tokenizer has one, and in it "<|endoftext|>" is just those characters.
    """
    size = max(4096, 16 * limit) if limit else len(text)
    while 4 * size < len(text):
        # A cut changes the tokens near it, so those kept must be the same under a far later cut.
        near, far = (_encode(tokenizer, text[:n], templated, limit) for n in (size, 2 * size + 1))
        if len(near.ids) == limit and near == far:
            return near
        size *= 4
    return _encode(tokenizer, text, templated, limit)


def pieces(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token's text. A character that takes several tokens goes to the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, i) or "" for i in ids]


def chunks(tokens: Tokens, context: int, bos: int | None) -> Iterator[Tokens]:
    """Disjoint pieces of 2 to `context` tokens. If the text opens with `bos`, each does."""
    lead = int(tokens.ids[:1] == [bos])
    for start in range(lead, len(tokens.ids), context - lead):
        piece = slice(start, start + context - lead)
        ids = tokens.ids[:lead] + tokens.ids[piece]
        if len(ids) > 1:
            yield Tokens(ids, tokens.spans[:lead] + tokens.spans[piece])
