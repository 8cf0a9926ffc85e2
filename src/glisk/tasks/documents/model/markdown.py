"""Reads a page's Markdown, as OCR models write it, into blocks."""

import re
from collections.abc import Iterator

import lxml.html
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode

from glisk.media.layer import Span, Style, merged
from glisk.tasks.documents.blocks import INLINE_MATH, Block, Cell, Kind, formula, plain, with_math

STYLES = {
    "b": Style.BOLD,
    "strong": Style.BOLD,
    "i": Style.ITALIC,
    "em": Style.ITALIC,
    "s": Style.STRUCK,
    "del": Style.STRUCK,
    "code": Style.CODE,
    "sup": Style.SUPERSCRIPT,
    "sub": Style.SUBSCRIPT,
    "latex": Style.LATEX,
}
# Any other tag is text that was printed on the page.
LAYOUT_NAMES = (
    "table|thead|tbody|tfoot|tr|td|th|caption|colgroup|col|br|hr|p|div|span|center|h[1-6]|"
    "ul|ol|li|b|i|u|s|em|strong|del|sub|sup"
)
OTHER_TAG_START = re.compile(rf"(?i)<(?!/?(?:{LAYOUT_NAMES})(?:\s[^<>]*|/)?>|!--[\w ]*-->)")
TABLE_WRAPPER = re.compile(r"<html>\s*<body>\s*(?=<table)|(?<=</table>)\s*</body>\s*</html>")
BRACKETED_MATH = re.compile(r"\\\((.+?)\\\)")
DISPLAYED_MATH = re.compile(r"\$\$((?:(?!\$\$).)+)\$\$|\\\[(.+)\\\]", re.DOTALL)
MAX_CELL_SPAN = 200


def _inline_math(state: StateInline, silent: bool) -> bool:
    """Takes a formula whole, since its backslashes and underscores are no markup."""
    match = INLINE_MATH.match(state.src, state.pos) or BRACKETED_MATH.match(state.src, state.pos)
    if match and not silent:
        state.push("latex_open", "latex", 1)
        state.push("text", "", 0).content = match[1].strip()
        state.push("latex_close", "latex", -1)
    if match:
        state.pos = match.end()
    return bool(match)


def _escaped(html: str) -> str:
    return OTHER_TAG_START.sub("&lt;", TABLE_WRAPPER.sub("", html))


PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable(["image", "reference"])
PARSER.inline.ruler.before("escape", "math", _inline_math)
PARSER.add_render_rule("html_inline", lambda _, tokens, at, *__: _escaped(tokens[at].content))


def parse(markdown: str) -> list[Block]:
    """Returns the blocks, which have no boxes."""
    nodes = SyntaxTreeNode(PARSER.parse(_unfenced(markdown))).children
    return [block for node in nodes for block in _blocks(node, 0)]


def _unfenced(markdown: str) -> str:
    """Removes the fence in which chat models put a whole answer."""
    first, _, rest = markdown.partition("\n")
    if first.strip() in ("```markdown", "```md"):
        return rest.rstrip().removesuffix("```").rstrip()
    return markdown


def _blocks(node: SyntaxTreeNode, depth: int) -> Iterator[Block]:
    if node.type == "heading":
        level = int(node.tag[1]) - 1
        yield Block(Kind.HEADING if level else Kind.TITLE, spans=_inline(node), level=level)
    elif node.type == "paragraph":
        math = DISPLAYED_MATH.fullmatch(node.children[0].content)
        yield formula(math[1] or math[2]) if math else Block(Kind.PARAGRAPH, spans=_inline(node))
    elif node.type in ("fence", "code_block"):
        code = plain(Kind.CODE, node.content.rstrip("\n"))
        code.label = node.info.strip()
        yield code
    elif node.type == "list_item":
        yield from _list_item(node, depth)
    elif node.type == "table":
        yield Block(Kind.TABLE, cells=_cells(_element(node).find(".//table")))
    elif node.type == "html_block":
        yield from _html_blocks(_parsed(_escaped(node.content)))
    else:
        for child in node.children:
            yield from _blocks(child, depth)


def _list_item(node: SyntaxTreeNode, depth: int) -> Iterator[Block]:
    marker = f"{node.info}{node.markup}" if node.info else ""
    children = list(node.children)
    if not children:  # As "2019." alone is.
        yield plain(Kind.PARAGRAPH, marker or node.markup)
        return
    spans = _inline(children.pop(0)) if children[0].type == "paragraph" else []
    yield Block(Kind.LIST_ITEM, spans=spans, level=depth, marker=marker)
    for child in children:
        yield from _blocks(child, depth + 1)


def _parsed(html: str) -> lxml.html.HtmlElement:
    return lxml.html.document_fromstring("<body>" + re.sub("(?i)<br[^>]*>", " ", html))


def _element(node: SyntaxTreeNode) -> lxml.html.HtmlElement:
    return _parsed(PARSER.renderer.render(node.to_tokens(), PARSER.options, {}))


def _inline(node: SyntaxTreeNode) -> list[Span]:
    return _spans(_element(node.children[0]))


def _spans(element: lxml.html.HtmlElement) -> list[Span]:
    spans = []
    for text in element.xpath(".//text()"):
        parent = text.getparent()
        around = [*([parent] if text.is_text else []), *parent.iterancestors()]
        style = Style(sum({STYLES[each.tag].value for each in around if each.tag in STYLES}))
        link = next((each.get("href") for each in around if each.tag == "a"), "")
        spans.append(Span(str(text), style, link))
    if spans:
        spans[0] = spans[0]._replace(text=spans[0].text.lstrip())
        spans[-1] = spans[-1]._replace(text=spans[-1].text.rstrip())
    return merged(spans)


def _html_blocks(root: lxml.html.HtmlElement) -> Iterator[Block]:
    """Yields tables as tables, and other text as paragraphs."""
    outside = ".//text()[not(ancestor::td | ancestor::th)] | .//table[not(ancestor::td)]"
    for part in root.xpath(outside):
        if not isinstance(part, str):
            table = Block(Kind.TABLE, cells=_cells(part), is_html=True)
            for cell in table.cells:
                cell.spans = [each for span in cell.spans for each in _with_math(span)]
            yield table
        elif part.strip():
            yield Block(Kind.PARAGRAPH, spans=with_math(part.strip()))


def _with_math(span: Span) -> list[Span]:
    return [span] if span.style else with_math(span.text)


def _cells(table: lxml.html.HtmlElement) -> list[Cell]:
    cells = []
    busy_until: dict[int, int] = {}  # By column: the first row that no earlier cell reaches into.
    rows = table.xpath("./tr | ./*/tr")
    for top, row in enumerate(rows):
        left = 0
        for cell in row.xpath("./td | ./th"):
            while busy_until.get(left, 0) > top:
                left += 1
            bottom = min(top + _span(cell.get("rowspan", "")), len(rows))
            columns = range(left, left + _span(cell.get("colspan", "")))
            cells.append(Cell(range(top, bottom), columns, cell.tag == "th", spans=_spans(cell)))
            busy_until |= dict.fromkeys(columns, bottom)
    return cells


def _span(attribute: str) -> int:
    return min(max(int(attribute[:9]), 1), MAX_CELL_SPAN) if attribute.isdecimal() else 1
