"""Checks LaTeX against the characters that the layer has in its place."""

import re
from collections import Counter

COMMAND = re.compile(r"\\(?:begin|end)\s*\{\w+\*?\}(?:\s*\{[lcr| ]+\})?|\\[a-zA-Z]+|\\.")
SYMBOL = "\u2217"  # Stands for what a command draws.


def as_drawn(latex: str) -> str:
    """Returns about the characters that a formula has on the page."""
    return re.sub(r"[{}^_&]", "", COMMAND.sub(SYMBOL, latex))


def _counts(pattern: str, text: str) -> Counter[str]:
    return Counter(re.findall(pattern, text))


def agrees(latex: str, drawn: str) -> bool:
    """Returns whether a formula has just the digits that are drawn, and no other Latin letters.

    A drawn letter may be in a command's name, as those of \\sin are.
    """
    own = as_drawn(latex)
    letters = _counts("[a-zA-Z]", drawn)
    return _counts("[0-9]", own) == _counts("[0-9]", drawn) and _counts(
        "[a-zA-Z]", own
    ) <= letters <= _counts("[a-zA-Z]", latex)
