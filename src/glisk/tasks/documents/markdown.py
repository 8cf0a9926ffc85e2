"""Reads a page's Markdown, as OCR models write it, into a DoclingDocument."""

import re

import lxml.html
from docling_core.types.doc import DocItemLabel, DoclingDocument, NodeItem, TableCell, TableData
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from glisk.tasks.documents.escaping import escape_other_tags

# Inline text is kept as written, since a formula's backslashes and underscores are no markup.
PARSER = MarkdownIt("commonmark").enable("table")
PARSER.add_render_rule(
    "html_inline", lambda _, tokens, at, *__: escape_other_tags(tokens[at].content)
)
MAX_CELL_SPAN = 200


def unfenced(markdown: str) -> str:
    """Removes the fence in which chat models put a whole answer."""
    first, _, rest = markdown.partition("\n")
    if first.strip() in ("```markdown", "```md"):
        return rest.rstrip().removesuffix("```").rstrip()
    return markdown


def parse(markdown: str) -> DoclingDocument:
    document = DoclingDocument(name="Document")
    for node in SyntaxTreeNode(PARSER.parse(markdown)).children:
        _add_block(document, node, None)
    return document


def _add_block(document: DoclingDocument, node: SyntaxTreeNode, parent: NodeItem | None) -> None:
    if node.tag == "h1":
        document.add_title(_inline_text(node), parent=parent)
    elif node.type == "heading":
        document.add_heading(_inline_text(node), level=int(node.tag[1]) - 1, parent=parent)
    elif node.type == "paragraph":
        _add_paragraph(document, _inline_text(node), parent)
    elif node.type in ("fence", "code_block"):
        document.add_code(node.content.rstrip("\n"), parent=parent)
    elif node.type in ("bullet_list", "ordered_list"):
        _add_list(document, node, parent)
    elif node.type == "table":
        _add_html(document, PARSER.renderer.render(node.to_tokens(), PARSER.options, {}), parent)
    elif node.type == "html_block":
        _add_html(document, escape_other_tags(node.content), parent)
    else:
        for child in node.children:
            _add_block(document, child, parent)


def _inline_text(node: SyntaxTreeNode) -> str:
    return "".join(child.content for child in node.children)


def _add_paragraph(document: DoclingDocument, text: str, parent: NodeItem | None) -> None:
    if text.startswith("$$") and text.endswith("$$") and text.count("$$") == 2:
        document.add_formula(text[2:-2].strip(), parent=parent)
    else:
        document.add_text(DocItemLabel.TEXT, text, parent=parent)


def _add_list(document: DoclingDocument, node: SyntaxTreeNode, parent: NodeItem | None) -> None:
    group = document.add_list_group(parent=parent)
    for entry in node.children:
        blocks = list(entry.children)
        text = _inline_text(blocks.pop(0)) if blocks and blocks[0].type == "paragraph" else ""
        marker = f"{entry.info}{entry.markup}" if node.type == "ordered_list" else ""
        if not entry.children:  # As "2019." alone is. HTML would drop an empty item.
            text, marker = marker, ""
        item = document.add_list_item(text, enumerated=bool(marker), marker=marker, parent=group)
        for block in blocks:
            _add_block(document, block, item)


def _add_html(document: DoclingDocument, html: str, parent: NodeItem | None) -> None:
    """Adds a block's tables as tables, and its other text as paragraphs."""
    root = lxml.html.document_fromstring("<body>" + re.sub("(?i)<br[^>]*>", " ", html))
    for part in root.xpath(
        ".//text()[not(ancestor::td | ancestor::th)] | .//table[not(ancestor::td)]"
    ):
        if not isinstance(part, str):
            document.add_table(_table(part), parent=parent)
        elif part.strip():
            _add_paragraph(document, part.strip(), parent)


def _table(table: lxml.html.HtmlElement) -> TableData:
    cells = []
    busy_until: dict[int, int] = {}  # By column: the first row that no earlier cell reaches into.
    rows = table.xpath("./tr | ./*/tr")
    for top, row in enumerate(rows):
        left = 0
        for cell in row.xpath("./td | ./th"):
            while busy_until.get(left, 0) > top:
                left += 1
            height = min(_span(cell.get("rowspan", "")), len(rows) - top)
            width = _span(cell.get("colspan", ""))
            cells.append(
                TableCell(
                    text=cell.text_content().strip(),
                    row_span=height,
                    col_span=width,
                    start_row_offset_idx=top,
                    end_row_offset_idx=top + height,
                    start_col_offset_idx=left,
                    end_col_offset_idx=left + width,
                    column_header=cell.tag == "th",
                )
            )
            busy_until |= dict.fromkeys(range(left, left + width), top + height)
    return TableData(table_cells=cells, num_rows=len(rows), num_cols=len(busy_until))


def _span(attribute: str) -> int:
    return min(max(int(attribute[:9]), 1), MAX_CELL_SPAN) if attribute.isdecimal() else 1
