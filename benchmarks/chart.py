"""Draws docs/images/race.svg from the tables under "Beside the peers" in docs/performance.md.

A row's best peer is the one whose figure is bold.
"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
WIDTH, LEFT, ROW, LONGEST_BAR = 860, 300, 44, 260
OURS, THEIRS = "#2456d6", "#a3acbb"


def read_tables():
    """Yields each race's title, and its rows' cells by their columns' names."""
    text = (DOCS / "performance.md").read_text()
    for title, table in re.findall(r"### (.*)\n\n(\| Workload \| Glisk .*\n(?:\|.*\n)+)", text):
        lines = table.splitlines()
        header, _, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
        yield title, [dict(zip(header, row, strict=True)) for row in rows]


def number(cell):
    return float(re.match(r"[\d.]+", cell.replace(",", ""))[0])


def text(x, y, content, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(content)}</text>'


def draw_row(row, top):
    (peer,) = [name for name, cell in row.items() if cell.startswith("**")]
    figures = {"Glisk": row["Glisk"], peer: row[peer].strip("*")}
    largest = max(map(number, figures.values()))
    yield text(20, top + 21, row["Workload"])
    yield text(WIDTH - 20, top + 21, row["Ratio"], 'text-anchor="end" font-weight="600"')
    for name, y, colour in (("Glisk", top, OURS), (peer, top + 18, THEIRS)):
        length = max(2, LONGEST_BAR * number(figures[name]) / largest)
        yield f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="15" fill="{colour}"/>'
        yield text(LEFT + length + 8, y + 12, f"{name}, {figures[name]}", 'font-size="13"')


def main():
    lines, top = [], 0
    for title, rows in read_tables():
        heading = f"{title} on two cores: Glisk and the best peer"
        lines.append(text(20, top + 32, heading, 'font-size="17" font-weight="600"'))
        top += 54
        for row in rows:
            lines += draw_row(row, top)
            top += ROW
    box = f'viewBox="0 0 {WIDTH} {top + 6}" width="{WIDTH}"'
    style = 'font-family="sans-serif" font-size="14" fill="#1c2330"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {box} {style}>'
    paper = '<rect width="100%" height="100%" rx="8" fill="#fff"/>'
    (DOCS / "images" / "race.svg").write_text("\n".join([opening, paper, *lines, "</svg>\n"]))


if __name__ == "__main__":
    main()
