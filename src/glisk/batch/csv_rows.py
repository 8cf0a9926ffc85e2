"""Reads back a CSV of results, which a spreadsheet or an editor may have saved since."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from glisk.batch.manifest import DELIMITERS

QUOTED = r'"(?:[^"]|"")*+'  # A cell, short of its closing quote.


class CsvLayout(NamedTuple):
    """How a file's rows are laid out. It may have gained columns, or had them moved."""

    names: Sequence[str]
    delimiter: str = ","
    line_end: str = "\r\n"

    def record(self, cells: Sequence[str]) -> str:
        """Returns a row's line with every cell quoted. A spreadsheet that splits at semicolons
        could otherwise find a formula within one.
        """
        text = io.StringIO()
        options = {"delimiter": self.delimiter, "lineterminator": self.line_end}
        csv.writer(text, quoting=csv.QUOTE_ALL, **options).writerow(cells)  # type: ignore[arg-type]
        return text.getvalue()


def read_header(lines: Iterator[str], names: Sequence[str]) -> tuple[CsvLayout | None, str]:
    """Returns the file's layout, if its header has all of these names, and the header's text."""
    csv.field_size_limit(2**31 - 1)
    header = next(lines, "")
    hint = ""
    if header.lower().startswith("sep="):  # Excel's way to name the delimiter.
        hint, header = header, next(lines, "")
    for _ in range(sum(name.count("\n") for name in names)):
        header += next(lines, "")
    line_end = header[len(header.rstrip("\r\n")) :] or "\r\n"
    for delimiter in DELIMITERS:
        cells = next(csv.reader(io.StringIO(header, ""), delimiter=delimiter), [])
        found = [plain(cell) for cell in cells]
        # A heading may have been capitalised or padded.
        missing = {name.strip().casefold(): name for name in map(plain, names) if name not in found}
        found = [missing.get(cell.strip().casefold(), cell) for cell in found]
        if Counter(map(plain, names)) <= Counter(found):
            return CsvLayout(found, delimiter, line_end), hint + header
    return None, hint + header


def plain(cell: str) -> str:
    """Returns a cell without what a spreadsheet may add or drop."""
    return cell.removeprefix("'").replace("\r\n", "\n")


def records(lines: Iterator[str], layout: CsvLayout) -> Iterator[tuple[list[str], str]]:
    """Yields each whole row's cells and its text, and stops at a row that Glisk left half written.
    Any other damage is a ValueError.
    """
    taken: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    try:
        for cells in csv.reader(noted(), delimiter=layout.delimiter, strict=True):
            text = "".join(taken)
            taken.clear()
            if not text.endswith(("\n", "\r")) and _is_cut_off(text, layout):
                return
            if any(cells[len(layout.names) :]):
                raise ValueError(f"it has {len(cells)} cells")
            if 0 < len(cells) < len(layout.names) - 1:  # Some programs leave out an empty last.
                raise ValueError(f"it has only {len(cells)} cells")
            yield cells, text
    except csv.Error as error:
        text = "".join(taken)
        if next(lines, None) is not None or not _is_cut_off(text, layout):
            raise ValueError("it has a quote that is not paired") from error


def _is_cut_off(text: str, layout: CsvLayout) -> bool:
    """Returns whether a file's last text is only the start of a row as Glisk writes it."""
    delimiter = re.escape(layout.delimiter)
    others = len(layout.names) - 1
    if re.fullmatch(f'(?:{QUOTED}"{delimiter}){{{others}}}{QUOTED}"', text):
        return False  # Only its line's end is missing.
    if not re.fullmatch(f'(?:{QUOTED}"{delimiter}){{0,{others}}}(?:{QUOTED}"?)?', text):
        return False
    # An opening quote that was never closed runs on through rows that have no quotes at all.
    later_lines = re.split("\r\n?|\n", text)[1:]
    has_later_row = any(line.count(layout.delimiter) >= others - 1 for line in later_lines[:-1])
    return not (has_later_row and text.endswith(layout.line_end))
