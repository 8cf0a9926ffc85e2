"""Makes words and lines of a PDF page's characters."""

import ctypes
import math
import re
import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from pypdfium2 import raw

from glisk.media.boxes import Box
from glisk.media.decoders.pdf import INVISIBLE_MODES, LINE_END_HYPHEN, font_name
from glisk.media.layer import UNKNOWN, Line, Span, Style, Word, merged

# Fonts' weights and flags are often wrong, so their names decide. The capitals are TeX's.
FONT_STYLES = {
    Style.BOLD: re.compile(r"(?i:bold|black|heavy|demi|-medi(ital)?$)|^(CM|SF|EC)(SS)?B|T[BZ]I?$"),
    Style.ITALIC: re.compile(r"(?i:ital|obli)|-(Bold)?It$|^(CM|SF|EC)(BX)?(TI|SL)"),
    Style.CODE: re.compile(r"(?i:mono(?!type)|monl|courier|code|consol|menlo|typewriter)|^..I?TT"),
}
MATH_FONT = re.compile(r"(?i:math|stix|^symbol)|^(CM(MI|SY|EX|BSY)|MS[AB]M|MT(MI|SY|EX)|r?[pt]xmi)")
# TeX draws an accent as a character of its own. These are the marks that combine in its place.
ACCENTS = dict(
    zip(
        "\x60\xb4\u02c6\u02dc\xaf\u02d8\u02d9\xa8\u02da\u02dd\u02c7\xb8\u02db",
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)
DOTLESS_I = "\u0131"
LIGATURES = range(0xFB00, 0xFB07)
HYPHENS = ("\x02", "\xad", "\u2010", "\u2011", LINE_END_HYPHEN)
# Of letters in any proportional face, roughly. Monospaced ones have too little spread to judge.
WIDTH_CLASSES = {
    "ijl": 0.26,
    "frtI": 0.33,
    "abcdeghknopqsuvxyz": 0.5,
    "ABCDEGHKNOQRUVXYw": 0.7,
    "mMW": 0.85,
}
USUAL_WIDTHS = {letter: width for letters, width in WIDTH_CLASSES.items() for letter in letters}
MIN_LETTERS, MIN_SPREAD, MIN_CORRELATION = 15, 0.07, 0.5
SAMPLED_CHARACTERS = 64
MAX_ADDRESS_BYTES = 8192
# Lengths in units of the font's size.
ASCENT, DESCENT = 0.8, 0.2
WORD_GAP = 0.13  # Beyond the line's usual gap between letters.
LEAST_SPACE = 0.08  # PDFium puts a space after any raised figure.
CELL_GAP = 0.7
CELL_GAP_BETWEEN_NUMBERS = 0.4
LINE_STEP = 0.65
SCRIPT_SIZE, SUPERSCRIPT_RISE, SUBSCRIPT_DROP = 0.9, 0.2, 0.1


class Frame(NamedTuple):
    """Maps a page's own coordinates to the pixels of the page, turned by `rotation` clockwise."""

    bounds: tuple[float, float, float, float]  # Left, bottom, right and top.
    rotation: int
    scale: float

    def point(self, x: float, y: float) -> tuple[float, float]:
        left, bottom, right, top = self.bounds
        from_edges = x - left, top - y, right - x, y - bottom  # Clockwise, from the left one.
        first = -self.rotation // 90
        return from_edges[first % 4] * self.scale, from_edges[(first + 1) % 4] * self.scale

    def box(self, left: float, bottom: float, right: float, top: float) -> Box:
        (x1, y1), (x2, y2) = self.point(left, bottom), self.point(right, top)
        return Box(min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))


class Type(NamedTuple):
    """How a run of characters is set."""

    size: float  # In points.
    rotation: int  # The turn of the page at which it is upright.
    style: Style
    is_math: bool
    is_invisible: bool


@dataclass(slots=True)
class Character:
    text: str
    type: Type
    size: float
    baseline: float  # This and `upright` are on the page as turned by its type's rotation.
    upright: Box
    box: Box
    follows_space: bool
    link: str = ""


def _type_of(layer: Any, index: int) -> Type:
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(layer, index, matrix)
    size = raw.FPDFText_GetFontSize(layer, index)
    angle = math.degrees(math.atan2(matrix.b * size, matrix.a * size))
    run = raw.FPDFText_GetTextObject(layer, index)
    name = font_name(raw.FPDFFont_GetBaseFontName, raw.FPDFTextObj_GetFont(run)).split("+")[-1]
    is_math = bool(MATH_FONT.search(name))
    style = Style.PLAIN
    for each, pattern in FONT_STYLES.items():
        if pattern.search(name) and not is_math:
            style |= each
    return Type(
        size=abs(size) * math.hypot(matrix.c, matrix.d),
        rotation=90 * round(angle / 90) % 360,
        style=style,
        is_math=is_math,
        is_invisible=raw.FPDFTextObj_GetTextRenderMode(run) in INVISIBLE_MODES,
    )


def usual_rotation(layer: Any) -> int | None:
    """Returns the turn of a page at which most of its text is upright, if it has any."""
    count = layer.count_chars()
    sample = range(0, count, max(1, count // SAMPLED_CHARACTERS))
    drawn = [index for index in sample if not raw.FPDFText_IsGenerated(layer, index)]
    rotations = Counter(_type_of(layer, index).rotation for index in drawn)
    return rotations.most_common(1)[0][0] if rotations else None


def links(page: Any, frame: Frame) -> dict[Box, str]:
    """Returns the addresses that a page links to, by their places."""
    found = {}
    position, link, area = ctypes.c_int(), raw.FPDF_LINK(), raw.FS_RECTF()
    while raw.FPDFLink_Enumerate(page, position, link):
        address = ctypes.create_string_buffer(MAX_ADDRESS_BYTES)
        raw.FPDFAction_GetURIPath(page.pdf, raw.FPDFLink_GetAction(link), address, len(address))
        if address.value and raw.FPDFLink_GetAnnotRect(link, area):
            box = frame.box(area.left, area.bottom, area.right, area.top)
            found[box] = address.value.decode(errors="replace")
    return found


def characters(layer: Any, frame: Frame, addresses: dict[Box, str]) -> Iterator[Character]:
    """Yields a page's characters but for its spaces, in the order in which they are drawn."""
    types: dict[int | None, Type] = {}
    area, x, y = raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
    follows_space = False
    for index, text in _texts(layer):
        if text.isspace():
            follows_space = True
            continue
        run = ctypes.cast(raw.FPDFText_GetTextObject(layer, index), ctypes.c_void_p).value
        if run not in types:
            types[run] = _type_of(layer, index)
        raw.FPDFText_GetLooseCharBox(layer, index, area)
        raw.FPDFText_GetCharOrigin(layer, index, x, y)
        own_frame = frame._replace(rotation=types[run].rotation)
        loose = own_frame.box(area.left, area.bottom, area.right, area.top)
        size = types[run].size * frame.scale
        if not loose.height / 5 < size < 20 * loose.height:  # A Type 3 font has its own units.
            size = max(loose.height, 1)
        _, baseline = own_frame.point(x.value, y.value)
        upright = Box(loose.left, baseline - ASCENT * size, loose.right, baseline + DESCENT * size)
        box = upright
        if own_frame != frame:
            box = frame.box(area.left, area.bottom, area.right, area.top)
        link = next((address for place, address in addresses.items() if place.holds(box)), "")
        yield Character(text, types[run], size, baseline, upright, box, follows_space, link)
        follows_space = False


def _texts(layer: Any) -> Iterator[tuple[int, str]]:
    """Yields each character with its index. PDFium gives the two halves of a rare one apart."""
    codes = [raw.FPDFText_GetUnicode(layer, index) for index in range(layer.count_chars())]
    for index, (code, following) in enumerate(pairwise([*codes, 0])):
        if 0xD800 <= code < 0xDC00 <= following < 0xE000:
            yield index, chr(0x10000 + (code - 0xD800 << 10) + following - 0xDC00)
        elif not 0xDC00 <= code < 0xE000:
            yield index, _text(code)


def _text(code: int) -> str:
    text = chr(code) if code <= 0x10FFFF else UNKNOWN
    if text in HYPHENS:
        return "-"
    if code in LIGATURES:
        return unicodedata.normalize("NFKC", text)
    is_unmapped = unicodedata.category(text) in ("Cc", "Co", "Cs") and text not in "\r\n\t"
    return UNKNOWN if is_unmapped else text


def are_misnamed(drawn: Sequence[Character]) -> bool:
    """Returns whether glyphs are not the letters that they are said to be, by their widths."""
    widths = defaultdict(list)
    for each in drawn:
        if (
            each.text in USUAL_WIDTHS
            and Style.CODE not in each.type.style
            and not each.type.is_math
        ):
            widths[each.text].append(each.upright.width / each.size)
    found = [statistics.median(own) for own in widths.values()]
    usual = [USUAL_WIDTHS[letter] for letter in widths]
    if len(found) < MIN_LETTERS or min(map(statistics.pstdev, (found, usual))) < MIN_SPREAD:
        return False
    return statistics.correlation(found, usual) < MIN_CORRELATION


def lines_of(drawn: Sequence[Character], rotation: int) -> list[Line]:
    """Returns the lines of a page that is turned by `rotation`."""
    runs: list[list[Character]] = []
    largest = None
    for character in drawn:
        if not (largest and _continues(runs[-1][-1], largest, character)):
            runs.append([])
            largest = character
        runs[-1].append(character)
        largest = max(largest, character, key=lambda each: each.size)
    return [
        Line(tuple(_words(_with_accents(run))), number, run[0].type.rotation != rotation)
        for number, run in enumerate(runs)
    ]


def _gap(before: Character, after: Character) -> float:
    return -before.upright.shared_width(after.upright) / max(before.size, after.size)


def _continues(last: Character, largest: Character, character: Character) -> bool:
    step = abs(character.baseline - largest.baseline) / max(character.size, largest.size)
    if character.type.rotation != last.type.rotation or step > LINE_STEP:
        return False
    if character.text in ACCENTS or last.text in ACCENTS:
        return True
    is_between_numbers = last.text.isdigit() and character.text.isdigit()
    is_tight = is_between_numbers and Style.CODE not in last.type.style
    return _gap(last, character) <= (CELL_GAP_BETWEEN_NUMBERS if is_tight else CELL_GAP)


def _with_accents(line: list[Character]) -> list[Character]:
    """Puts each accent that is drawn over a letter on that letter."""
    for accent in [character for character in line if character.text in ACCENTS]:
        x, _ = accent.upright.centre
        beneath = (each for each in line if each.upright.left < x < each.upright.right)
        if letter := next((each for each in beneath if each.text not in ACCENTS), None):
            base = letter.text.replace(DOTLESS_I, "i")
            letter.text = unicodedata.normalize("NFC", base + ACCENTS[accent.text])
            index = line.index(accent)
            del line[index]
            if line[index : index + 1] == [letter]:
                letter.follows_space = accent.follows_space
    return line


def _words(line: Sequence[Character]) -> Iterator[Word]:
    """Splits a line at spaces, and at the gaps in tight text that PDFium takes for none."""
    gaps = [_gap(before, after) for before, after in pairwise(line)]
    least = max(0, statistics.median(gaps or [0])) + WORD_GAP
    size = statistics.median_high(each.size for each in line)
    baseline = statistics.median(each.baseline for each in line if each.size >= size)
    starts = [
        index
        for index, (gap, (before, after)) in enumerate(zip(gaps, pairwise(line), strict=True), 1)
        if (_is_spaced(before, after, gap) if after.follows_space else gap > least)
        and (after.follows_space or Style.CODE not in before.type.style & after.type.style)
    ]
    for start, end in pairwise([0, *starts, len(line)]):
        word = line[start:end]
        yield Word(
            spans=tuple(merged(_span(each, size, baseline) for each in word)),
            box=Box.around(each.box for each in word),
            size=max(each.size for each in word),
            is_math=any(each.type.is_math for each in word),
        )


def _is_spaced(before: Character, after: Character, gap: float) -> bool:
    """Returns whether to believe a space of PDFium's. An italic f reaches over a true one."""
    return gap > LEAST_SPACE or (before.text == "f" and before.baseline == after.baseline)


def _span(character: Character, size: float, baseline: float) -> Span:
    style = character.type.style
    rise = (baseline - character.baseline) / size
    if character.size < SCRIPT_SIZE * size and rise > SUPERSCRIPT_RISE:
        style |= Style.SUPERSCRIPT
    elif character.size < SCRIPT_SIZE * size and rise < -SUBSCRIPT_DROP:
        style |= Style.SUBSCRIPT
    return Span(character.text, style, character.link)
