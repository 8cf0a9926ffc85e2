"""One HTML page, which fetches nothing and runs nothing."""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import groupby
from typing import TextIO
from urllib.parse import quote

import latex2mathml.converter
import lxml.html

from glisk.media.layer import Span, Style
from glisk.tasks.documents.blocks import FURNITURE, Block, Cell, Kind
from glisk.tasks.documents.page import PageContent
from glisk.tasks.documents.writers import inline

HEAD = """<!DOCTYPE html>
<html>
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>
body {{ max-width: 50rem; margin: 2rem auto; padding: 0 1rem; font: 1rem/1.5 sans-serif }}
img {{ max-width: 100% }}
pre {{ padding: 0.75rem; overflow: auto; background: #f4f4f4 }}
table {{ margin: 1rem 0; border-collapse: collapse }}
td, th {{ padding: 0.25rem 0.5rem; border: 1px solid #bbb; text-align: left }}
</style>
</head>
<body>
"""
TAGS = {
    Style.CODE: "code",
    Style.SUPERSCRIPT: "sup",
    Style.SUBSCRIPT: "sub",
    Style.ITALIC: "em",
    Style.BOLD: "strong",
    Style.STRUCK: "del",
}
EMPHASIS = Style.BOLD | Style.ITALIC
LIVE_ATTRIBUTES = ("href", "style", "class", "id")


def write(pages: Iterable[PageContent], file: TextIO, name: str) -> None:
    file.write(HEAD.format(title=escape(name)))
    for page in pages:
        for is_list, run in groupby(page.blocks, lambda block: block.kind is Kind.LIST_ITEM):
            blocks = list(run)
            parts = _lists(blocks) if is_list else map(_block, blocks)
            file.writelines(f"{part}\n" for part in parts)
    file.write("</body>\n</html>\n")


def _lists(items: Sequence[Block]) -> Iterator[str]:
    """Yields lists, in which each item holds the deeper ones that follow it."""
    nested: list[tuple[Block, list[Block]]] = []
    for item in items:
        if nested and item.level > nested[-1][0].level:
            nested[-1][1].append(item)
        else:
            nested.append((item, []))
    for is_numbered, run in groupby(nested, lambda pair: bool(_number(pair[0]))):
        tag = "ol" if is_numbered else "ul"
        yield f"<{tag}>\n{''.join(_item(*pair) for pair in run)}</{tag}>"


def _number(item: Block) -> str:
    return item.marker[:-1] if re.fullmatch(r"\d+[.)]", item.marker) else ""


def _item(item: Block, deeper: Sequence[Block]) -> str:
    content = _inline(item.spans) + "".join(_lists(deeper))
    if number := _number(item):
        return f'<li value="{number}">{content}</li>\n'
    return f"<li>{f'{escape(item.marker)} {content}'.lstrip()}</li>\n"


def _block(block: Block) -> str:
    match block.kind:
        case Kind.TITLE | Kind.HEADING:
            level = block.level + 1 if block.kind is Kind.HEADING else 1
            return f"<h{level}>{_inline(block.spans, EMPHASIS)}</h{level}>"
        case Kind.CODE:
            return f"<pre><code>{escape(block.text, quote=False)}</code></pre>"
        case Kind.FORMULA if block.latex:
            return _mathml(block.latex, "block")
        case Kind.TABLE:
            return table(block, has_mathml=True)
        case Kind.FIGURE:
            labels = inline.plain_text(block.spans)
            if block.image:
                return f'<figure><img src="{quote(block.image)}" alt="{escape(labels)}"></figure>'
            return inline.comment(f"image: {labels}" if labels else "image")
        case kind if kind in FURNITURE:
            return inline.comment(inline.plain_text(block.spans))
    return f"<p>{_inline(block.spans)}</p>"


def table(block: Block, has_mathml: bool = False) -> str:
    """Returns a table on one line."""
    rows = []
    for top, row in enumerate(block.grid()):
        starts = (
            cell
            for left, cell in enumerate(row)
            if not cell or (cell.rows.start, cell.columns.start) == (top, left)
        )
        cells = (_cell(cell, has_mathml) if cell else "<td></td>" for cell in starts)
        rows.append(f"<tr>{''.join(cells)}</tr>")
    return " ".join(f"<table>{''.join(rows)}</table>".splitlines())


def _cell(cell: Cell, has_mathml: bool) -> str:
    tag = "th" if cell.is_header else "td"
    sizes = {"rowspan": len(cell.rows), "colspan": len(cell.columns)}
    attributes = "".join(f' {name}="{size}"' for name, size in sizes.items() if size > 1)
    return f"<{tag}{attributes}>{_inline(cell.spans, has_mathml=has_mathml)}</{tag}>"


def _inline(spans: Iterable[Span], ignored: Style = Style.PLAIN, has_mathml: bool = True) -> str:
    text = ""
    for address, run in groupby(spans, inline.address_of):
        linked = "".join(_span(span.text, span.style & ~ignored, has_mathml) for span in run)
        text += f'<a href="{escape(address)}">{linked}</a>' if address else linked
    return text


def _span(text: str, style: Style, has_mathml: bool) -> str:
    if Style.LATEX in style:
        return _mathml(text, "inline") if has_mathml else f"${escape(inline.inert_latex(text))}$"
    text = escape(text, quote=False)
    for each, tag in TAGS.items():
        text = f"<{tag}>{text}</{tag}>" if each in style else text
    return text


def _mathml(latex: str, display: str) -> str:
    """Returns a formula as MathML, or as it is written if that cannot be made."""
    latex = inline.inert_latex(latex)
    try:
        mathml = lxml.html.fragment_fromstring(
            latex2mathml.converter.convert(latex, display=display)
        )
    except Exception:  # It raises a dozen kinds of error for faulty LaTeX.
        mathml = None
    if mathml is None or not all(map(_is_inert, mathml.iter())):
        return f"<code>{escape(latex, quote=False)}</code>"
    return str(lxml.html.tostring(mathml, encoding="unicode"))


def _is_inert(element: lxml.html.HtmlElement) -> bool:
    is_math = isinstance(element.tag, str) and re.fullmatch(r"m(?!eta|arquee)[a-z]+", element.tag)
    names = element.attrib
    return bool(is_math) and not any(name in LIVE_ATTRIBUTES or name[:2] == "on" for name in names)
