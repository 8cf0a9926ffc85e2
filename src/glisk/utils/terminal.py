"""Makes a model's text safe to print. An image could make a model write escape sequences."""

import re
import sys

CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the line feed.


def without_controls(text: str) -> str:
    return CONTROLS.sub("\ufffd", text)


def printable(text: str) -> str:
    """Returns the text for stdout, which gets it unchanged unless it is a terminal."""
    return without_controls(text) if sys.stdout.isatty() else text
