"""Whether a solution ends in the right answer."""

import re
from functools import cache

MAX_CHARACTERS = 500


def boxed(text: str) -> str | None:
    """Return what the last complete \\boxed{…} holds; None if there is none, or it is empty."""
    for opening in reversed(list(re.finditer(r"\\boxed\s*\{", text))):
        depth, rest = 1, text[opening.end() :]
        for brace in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return rest[: brace.start()].strip() or None
    return None


def _plain(latex: str) -> str:
    """Remove spacing and size commands, so that most equal answers need no parsing."""
    bare = re.sub(r"\\[,;:! ]|\\(left|right)\b|\s", "", latex.lower())
    return re.sub(r"\\[dt]frac", r"\\frac", bare).rstrip(".")


@cache
def _same(given: str, answer: str) -> bool:
    if _plain(given) == _plain(answer):
        return True
    from math_verify import LatexExtractionConfig, parse, verify

    # Only the LaTeX grammar reads the text. math-verify's other extractor calls `eval`.
    gold, found = (parse(f"\\boxed{{{t}}}", [LatexExtractionConfig()]) for t in (answer, given))
    return bool(verify(gold, found))


def is_correct(text: str, answer: str) -> bool:
    given = boxed(text)
    return given is not None and len(given) <= MAX_CHARACTERS and _same(given, answer)
