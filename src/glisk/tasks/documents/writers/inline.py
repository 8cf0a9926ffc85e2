"""What the formats share in writing a passage's text, so that it stays text."""

import re
from collections.abc import Iterable
from typing import TextIO

from glisk.media.layer import Span, Style

SCRIPTS = {
    Style.SUPERSCRIPT: dict(zip("0123456789+-−=()", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾", strict=True)),  # noqa: RUF001
    Style.SUBSCRIPT: dict(zip("0123456789+-−=()", "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎", strict=True)),  # noqa: RUF001
}
WEB_ADDRESS = re.compile(r"(?i)https?://|mailto:")
# The commands with which MathJax and KaTeX make links, styles and elements.
LIVE_COMMAND = re.compile(
    r"\\(?=(?:href|url|style|class|cssId|html[A-Z]\w+|includegraphics|mmlToken|require)\s*[{[])"
)


def address_of(span: Span) -> str:
    """Returns where a span links to, if that is on the web or a mailbox."""
    return span.link if WEB_ADDRESS.match(span.link) else ""


def in_unicode(span: Span) -> Span:
    """Writes a raised or lowered number in Unicode's own digits, so that it joins no other."""
    for style, characters in SCRIPTS.items():
        if style in span.style and all(each in characters or each == "," for each in span.text):
            text = "".join(characters.get(each, each) for each in span.text)
            return Span(text, span.style & ~style, span.link)
    return span


def plain_text(spans: Iterable[Span]) -> str:
    """Returns text without styles. LaTeX stands between dollar signs."""
    shown = map(in_unicode, spans)
    return "".join(f"${text}$" if Style.LATEX in style else text for text, style, _ in shown)


def inert_latex(latex: str) -> str:
    """Returns a formula on one line, with nothing live in it. LaTeX ignores the added spaces."""
    latex = LIVE_COMMAND.sub(r"\\backslash ", " ".join(latex.splitlines()))
    latex = re.sub(r"\](?=[(:])", "] ", latex)
    return re.sub("<(?=[A-Za-z/!?])", "< ", latex) if ">" in latex else latex


def comment(text: str) -> str:
    return f"<!-- {re.sub('-(?=-)', '- ', ' '.join(text.split())).replace('<', '&lt;')} -->"


def write_apart(texts: Iterable[str], file: TextIO) -> None:
    """Writes texts with a blank line between them."""
    for index, text in enumerate(filter(None, texts)):
        file.write(f"\n{text}\n" if index else f"{text}\n")
        file.flush()
