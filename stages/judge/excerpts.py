"""How a window of text is shown to a judge."""

import re
from collections.abc import Mapping
from typing import Any

CHARACTERS = 280


def one_line(text: str) -> str:
    """Put a text on one line without [FOCUS] marks, so that it cannot pass for another example."""
    return re.sub(r"(?i)\[(/?FOCUS)\]", r"(\1)", "\\n".join(f"{text}.".splitlines())[:-1])


def marked(window: Mapping[str, Any]) -> str:
    """Write a row of `example_windows` with its focus marked.

    A long one loses its outermost context and then its earliest text, but never its marks.
    """
    focus = one_line(window["focus"])[-CHARACTERS:]
    room = (CHARACTERS - len(focus)) // 2
    before, after = (one_line(window[side] or "") for side in ("before", "after"))
    return f"{before[max(0, len(before) - room) :]}[FOCUS]{focus}[/FOCUS]{after[:room]}"
