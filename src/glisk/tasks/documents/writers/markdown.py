"""Markdown, as GitHub reads it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TextIO
from urllib.parse import quote

from glisk.media.layer import Span, Style, merged
from glisk.tasks.documents.blocks import FURNITURE, INLINE_MATH, Block, Kind
from glisk.tasks.documents.page import PageContent
from glisk.tasks.documents.writers import html, inline

MARKUP = re.compile(r"[*`]|~(?=~)|\\(?=\W|_|$)|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:]")
LINE_MARKUP = re.compile(r"^(?=#+(?: |$)|>|[-+](?: |$)|[-=]+ *$|~)", re.MULTILINE)
ENTITY_START = re.compile(r"&(?=#?\w+;)")
TAG_START = re.compile(r"<(?=[A-Za-z/!?]|$)")
DELIMITERS = {Style.ITALIC: "*", Style.BOLD: "**", Style.STRUCK: "~~"}
TAGS = {Style.SUPERSCRIPT: "sup", Style.SUBSCRIPT: "sub"}
EMPHASIS = Style.BOLD | Style.ITALIC
URL_CHARACTERS = "/:?#@!$&'*+,;=%~"


def write(pages: Iterable[PageContent], file: TextIO, name: str) -> None:
    inline.write_apart((markdown_of(page.blocks) for page in pages), file)


def markdown_of(blocks: Sequence[Block], has_html: bool = True) -> str:
    """Returns blocks as Markdown. Without HTML it has no comments, so furniture is shown."""
    parts = []
    for is_list, run in groupby(blocks, lambda block: block.kind is Kind.LIST_ITEM):
        if is_list:
            parts.append("\n".join(_items(run, has_html)))
        else:
            parts += [_block(block, has_html) for block in run]
    return "\n\n".join(filter(None, parts))


def _items(items: Iterable[Block], has_html: bool) -> Iterator[str]:
    depth = -1
    for item in items:
        depth = min(item.level, depth + 1)
        is_number = re.fullmatch(r"\d+[.)]", item.marker)
        marker = item.marker if is_number else f"- {item.marker}".rstrip()
        yield f"{'    ' * depth}{marker} {_text(item.spans, has_html)}"


def _block(block: Block, has_html: bool) -> str:
    match block.kind:
        case Kind.TITLE | Kind.HEADING:
            level = block.level + 1 if block.kind is Kind.HEADING else 1
            return f"{'#' * level} {_one_line(block.spans, has_html)}"
        case Kind.CODE:
            fence = _fence(block.text, 3)
            language = re.sub(r"[^\w+#]|^unknown$", "", block.label.lower())
            return f"{fence}{language}\n{block.text}\n{fence}"
        case Kind.FORMULA if block.latex:
            return f"$${inline.inert_latex(block.latex)}$$"
        case Kind.TABLE:
            return html.table(block) if block.is_html and has_html else _table(block, has_html)
        case Kind.FIGURE:
            return _figure(block, has_html)
        case kind if kind in FURNITURE and has_html:
            return inline.comment(inline.plain_text(block.spans))
    return _text(block.spans, has_html)


def _figure(figure: Block, has_html: bool) -> str:
    labels = inline.plain_text(figure.spans)
    if figure.image:
        return f"![{_bracketless(_escaped(labels)) or 'Image'}]({quote(figure.image)})"
    return inline.comment(f"image: {labels}" if labels else "image") if has_html else "*(figure)*"


def _table(table: Block, has_html: bool) -> str:
    """Returns a table with one row of headers. A cell is repeated in each place that it spans."""
    grid = table.grid()
    count = max(1, table.header_rows)
    texts = {cell: _one_line(cell.spans, has_html).replace("|", r"\|") for cell in table.cells}
    header = [
        " ".join(texts[cell] for cell in dict.fromkeys(column) if cell).strip()
        for column in zip(*grid[:count], strict=True)
    ]
    rows = [[texts[cell] if cell else "" for cell in row] for row in grid[count:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _one_line(spans: Iterable[Span], has_html: bool) -> str:
    """Returns the text of a heading or a cell, which needs no emphasis."""
    even = (span._replace(style=span.style & ~EMPHASIS) for span in spans)
    return " ".join(_inline(merged(even), has_html).split())


def _text(spans: Sequence[Span], has_html: bool) -> str:
    lines = _inline(spans, has_html).splitlines()
    return LINE_MARKUP.sub(r"\\", "\n".join(filter(None, map(str.strip, lines))))


def _inline(spans: Iterable[Span], has_html: bool) -> str:
    text = ""
    for address, run in groupby(merged(map(inline.in_unicode, spans)), inline.address_of):
        linked = _styled(list(run), has_html, list(DELIMITERS))
        if address:
            text = re.sub(r"!$", r"\\!", text)  # Or the link would be a picture, and be fetched.
            linked = f"[{_bracketless(linked)}]({quote(address, URL_CHARACTERS)})"
        text += f"\\{linked}" if text.endswith("]") and linked[:1] in ("(", ":") else linked
    return text


def _styled(spans: Sequence[Span], has_html: bool, styles: Sequence[Style]) -> str:
    """Returns spans with these styles' delimiters around them."""
    if not styles:
        return re.sub(r"(?<=\])(?=\()", " ", "".join(_span(span, has_html) for span in spans))
    text = ""
    for has_style, run in groupby(spans, lambda span: styles[0] in span.style):
        inner = _styled(list(run), has_html, styles[1:])
        if has_style and (core := inner.strip()):
            inner = inner.replace(core, DELIMITERS[styles[0]].join(["", core, ""]), 1)
        text += inner
    return text


def _span(span: Span, has_html: bool) -> str:
    if Style.LATEX in span.style:
        return f"${inline.inert_latex(span.text)}$"
    if Style.CODE in span.style and span.text.strip():
        fence = _fence(span.text, 1)
        padding = " " * (len(fence) > 1)
        return f"{fence}{padding}{' '.join(span.text.splitlines())}{padding}{fence}"
    tag = next((tag for style, tag in TAGS.items() if style in span.style and has_html), None)
    return f"<{tag}>{_escaped(span.text)}</{tag}>" if tag else _escaped(span.text)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _escaped(text: str) -> str:
    text = MARKUP.sub(r"\\\g<0>", text)
    if INLINE_MATH.search(text):
        text = text.replace("$", r"\$")
    return TAG_START.sub("&lt;", ENTITY_START.sub("&amp;", text))


def _bracketless(text: str) -> str:
    return re.sub(r"[][]", r"\\\g<0>", text)
