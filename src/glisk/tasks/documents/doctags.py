"""Reads a page's DocTags with docling-core, after repairing what that would drop in silence.

docling-core skips text outside the elements that it knows, empties an element that is not closed,
and takes anything in angle brackets for a tag, such as the <stdio.h> of an #include.
"""

import re
from collections.abc import Iterator

from docling_core.types.doc import DoclingDocument, DocTagsDocument, ListItem
from PIL import Image

from glisk.tasks.documents.escaping import cells_of

ELEMENT_NAMES = (
    "title|text|section_header_level_[1-6]|page_header|page_footer|caption|footnote|formula|code|"
    "checkbox_selected|checkbox_unselected|ordered_list|unordered_list|otsl|picture|chart"
)
# docling-core cannot show these, or runs their words together. Their text becomes paragraphs.
UNWRAPPED_NAMES = (
    "doctag|page_break|paragraph|references?|handwritten_text|form|group|inline|smiles|"
    r"document_index|key_value_region|section_header_level_0|(?:key|value|link)_\d+"
)
CELL_NAMES = "fcel|ecel|lcel|ucel|xcel|ched|rhed|srow|nl"
ELEMENT = re.compile(f"<({ELEMENT_NAMES})>(.*?)</\\1>", re.DOTALL)
TAG = rf"</?(?:{ELEMENT_NAMES}|{UNWRAPPED_NAMES}|{CELL_NAMES}|list_item|loc_\d+)>"
CODE_TAG = r"<loc_\d+>|<_[^<>]+_>|</?(?:caption|footnote)>"
FIGURE_TAG = rf"{TAG}|<[a-z_]+>(?=<|$)"  # A figure's class is a tag as well.
TABLE = re.compile(
    f"((?:<otsl>|<(?:{CELL_NAMES})>).*?(?:</otsl>|<nl>(?!<(?:{CELL_NAMES})>)|$))", re.S
)
BOX = re.compile(r"<loc_(\d{1,9})>" * 4)
# The model copies a printed bullet, and each format then adds its own.
BULLET = re.compile(r"(<list_item>(?:<loc_\d+>)*)[·•◦▪■●] +(?=[^<\s])")
NUMBER = re.compile(r"(\d+[.)]) +(?=\S)")  # As printed before a list's item.
GRID = 500  # Locations run from 0 to this.
BRACKET = "\ufdd3"  # A noncharacter, which stands for a "<" of the text during parsing.


def parse(doctags: str, size: tuple[int, int]) -> DoclingDocument:
    """Returns a document of one page of this size in pixels. Its figures have no pixels."""
    blank = Image.new("1", size)  # docling-core would compress the real page, and keep it.
    tagged = DocTagsDocument.from_doctags_and_image_pairs([repaired(doctags)], [blank])
    document = DoclingDocument.load_from_doctags(tagged)
    document.pages[1].image = None
    for picture in document.pictures:
        picture.image = None
    for item in document.texts:
        item.text = item.text.replace(BRACKET, "<")
        item.orig = item.orig.replace(BRACKET, "<")
        if isinstance(item, ListItem) and item.enumerated and (number := NUMBER.match(item.text)):
            item.marker = number[1]  # docling-core counts from 1 on every page.
            item.text = item.text[number.end() :]
    for cell in cells_of(document):
        cell.text = cell.text.replace(BRACKET, "<")
    return document


def repaired(doctags: str) -> str:
    """Returns DocTags that are only whole elements."""
    doctags = BOX.sub(_upright_box, doctags)
    doctags = BULLET.sub(r"\1", doctags)
    elements: list[tuple[str, str]] = []
    end = 0
    for match in ELEMENT.finditer(doctags):
        elements += _loose_elements(doctags[end : match.start()])
        elements.append((match[1], match[2]))
        end = match.end()
    elements += _loose_elements(doctags[end:])
    return "\n".join(f"<{name}>{_protected(name, content)}</{name}>" for name, content in elements)


def _upright_box(match: re.Match[str]) -> str:
    """Returns a box that lies on the page and is not empty."""
    x1, y1, x2, y2 = (min(int(value), GRID) for value in match.groups())
    left = min(x1, x2, GRID - 1)
    top = min(y1, y2, GRID - 1)
    box = (left, top, max(x1, x2, left + 1), max(y1, y2, top + 1))
    return "".join(f"<loc_{value}>" for value in box)


def _loose_elements(text: str) -> Iterator[tuple[str, str]]:
    """Yields the name and content of elements for what stands outside any, or was cut off."""
    if unclosed := re.search("<(code|formula)>", text):
        yield from _loose_elements(text[: unclosed.start()])
        yield unclosed[1], text[unclosed.end() :]
        return
    for index, part in enumerate(TABLE.split(text)):
        if index % 2:
            yield "otsl", re.sub("</?otsl>", "", part).removesuffix("<nl>") + "<nl>"
            continue
        before, *items = part.split("<list_item>")
        yield from _paragraphs(before)
        if items:
            name = "ordered_list" if "<ordered_list>" in before else "unordered_list"
            contents = (re.sub("</?(?:un)?ordered_list>|</list_item>", "", item) for item in items)
            yield name, "".join(f"<list_item>{content}</list_item>" for content in contents)


def _paragraphs(text: str) -> Iterator[tuple[str, str]]:
    text = re.sub(r"</key_\d+>\s*<value_\d+>", " ", text)
    for paragraph in re.split(rf"\n\s*\n|</?(?:{UNWRAPPED_NAMES}|{ELEMENT_NAMES})>", text):
        if re.sub(TAG, "", paragraph).strip():
            yield "text", paragraph


def _protected(name: str, content: str) -> str:
    """Hides each "<" that starts no tag."""
    tag = {"code": CODE_TAG, "picture": FIGURE_TAG, "chart": FIGURE_TAG}.get(name, TAG)
    return re.sub(f"(?!{tag})<", BRACKET, content)
