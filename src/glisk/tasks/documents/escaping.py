"""Keeps a page's text from becoming live HTML, a script's link or a fetch in the output.

docling-core escapes paragraphs, but not table cells, formulas or Markdown's links. A model's own
Markdown keeps the tags that lay out tables and text.
"""

import html
import re
from collections.abc import Iterator
from urllib.parse import unquote

from docling_core.types.doc import CodeItem, DoclingDocument, FormulaItem, TableCell
from markdown_it import MarkdownIt
from markdown_it.token import Token

LAYOUT_NAMES = (
    "table|thead|tbody|tfoot|tr|td|th|caption|colgroup|col|br|hr|p|div|span|center|h[1-6]|"
    "ul|ol|li|b|i|u|s|em|strong|del|sub|sup"
)
# With no brackets in a value, a style cannot name a URL.
LAYOUT_ATTRIBUTE = (
    r"(?:rowspan|colspan|scope|v?align|border|cellpadding|cellspacing|width|height|class|style)"
    r"""=(?:[\w%]+|"[\w :;%.,#-]*"|'[\w :;%.,#-]*')"""
)
LAYOUT_TAG = rf"</?(?:{LAYOUT_NAMES})(?: +{LAYOUT_ATTRIBUTE})* */?>|<!--[\w ]*-->"
TABLE_WRAPPER = re.compile(r"<html>\s*<body>\s*(?=<table)|(?<=</table>)\s*</body>\s*</html>")
OTHER_TAG_START = re.compile(rf"(?!{LAYOUT_TAG})<(?=[a-z/!?])", re.IGNORECASE)
LINK_START = re.compile(r"\](?=[(:])")  # Of a link's address, or of a reference's.
FENCE = re.compile("```|~~~")
MATH = re.compile(r"(\$[^$]+\$)")
# The commands with which MathJax and KaTeX make links, styles and elements.
LIVE_COMMAND = re.compile(
    r"\\(?=(?:href|url|style|class|cssId|html[A-Z]\w+|includegraphics|mmlToken|require)\s*[{[])"
)
LIVE_MATHML_ATTRIBUTE = re.compile(r' (?:href|style|class|id)="[^"]*"')


class LenientParser(MarkdownIt):
    """Finds every link that some viewer would follow."""

    def validateLink(self, url: str) -> bool:
        return True


PARSER = LenientParser("commonmark").enable("table")


def escape_other_tags(markup: str) -> str:
    """Returns HTML in which only the tags for layout are still tags."""
    return OTHER_TAG_START.sub("&lt;", TABLE_WRAPPER.sub("", markup))


def escape_links(text: str) -> str:
    return LINK_START.sub(r"]\\", text)


def safe_markdown(markdown: str) -> str:
    """Returns a model's Markdown with what would be live in it escaped, and the rest as written."""
    markdown = TABLE_WRAPPER.sub("", re.sub(r"\r\n?", "\n", markdown))
    while True:  # Escaping a tag can change the blocks that follow it.
        inert, raw_html = _sorted_lines(markdown)
        escaped = "\n".join(
            line if number in inert else _escaped_line(line, number in raw_html)
            for number, line in enumerate(markdown.split("\n"))
        )
        if escaped == markdown:
            return markdown
        markdown = escaped


def _sorted_lines(markdown: str) -> tuple[set[int], set[int]]:
    """Returns the numbers of the lines that are code or harmless text, and of those in HTML."""
    inert: set[int] = set()
    live: set[int] = set()
    raw_html: set[int] = set()
    for token in PARSER.parse(markdown):
        lines = range(*token.map or [0])
        if token.type == "html_block":
            raw_html.update(lines)
        elif token.type in ("fence", "code_block"):
            inert.update(lines)
        elif token.type == "inline":
            is_live = LIVE_COMMAND.search(token.content) or any(map(_is_live, token.children or ()))
            (live if is_live else inert).update(lines)
    return inert - live, raw_html


def _is_live(token: Token) -> bool:
    if token.type == "html_inline":
        return bool(OTHER_TAG_START.match(token.content))
    address = re.sub(r"\s", "", unquote(str(token.attrs.get("href", token.attrs.get("src", "")))))
    if token.type == "link_open" and re.match("(?i)https?:|mailto:", address):
        return False
    return bool(re.match(r"[^/]*:|[/\\]{2}", address))


def _escaped_line(line: str, is_html: bool) -> str:
    """Escapes a line. LaTeX has no entities, but ignores a space."""
    line = LIVE_COMMAND.sub(r"\\backslash ", line)
    if is_html:  # Markdown's links mean nothing there.
        return OTHER_TAG_START.sub("&lt;", line)
    return "".join(
        _spaced(part) if index % 2 else escape_links(OTHER_TAG_START.sub("&lt;", part))
        for index, part in enumerate(MATH.split(line))
    )


def _spaced(latex: str) -> str:
    return LINK_START.sub("] ", re.sub("<(?=[A-Za-z/!?])", "< ", latex))


def _safe_formula(latex: str) -> str:
    """Returns the formula on one line, where a tag is not one without its ">"."""
    latex = LIVE_COMMAND.sub(r"\\backslash ", " ".join(latex.splitlines()))
    return _spaced(latex) if ">" in latex else LINK_START.sub("] ", latex)


def cells_of(document: DoclingDocument) -> Iterator[TableCell]:
    """Yields the cells of a document's tables and charts."""
    charts = [picture.meta.tabular_chart for picture in document.pictures if picture.meta]
    tables = [table.data for table in document.tables]
    for table in tables + [chart.chart_data for chart in charts if chart]:
        yield from table.table_cells


def escaped_for_markdown(document: DoclingDocument, has_links: bool) -> DoclingDocument:
    """Returns a copy that docling-core exports as text alone, and as links if it `has_links`."""
    document = document.model_copy(deep=True)
    for item in document.texts:
        if isinstance(item, FormulaItem):
            item.text = _safe_formula(item.text)
        elif not isinstance(item, CodeItem):
            # A stray fence would turn the next block of code inside out.
            item.text = FENCE.sub(lambda fence: f"\\{fence[0][0]}" * 3, item.text)
            item.text = item.text if has_links else escape_links(item.text)
    for cell in cells_of(document):
        if re.search(r"<|&#?\w+;", cell.text):
            cell.text = html.escape(cell.text, quote=False)
        cell.text = escape_links(cell.text)
    return document


def without_live_mathml(body: str) -> str:
    r"""Removes from docling-core's HTML the attributes that \href, \style and \class become."""
    return re.sub("<m[a-z]+ [^>]*>", lambda tag: LIVE_MATHML_ATTRIBUTE.sub("", tag[0]), body)
