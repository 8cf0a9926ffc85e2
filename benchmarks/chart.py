"""Draws docs/images/race.svg from the first table under "Beside the peers" in docs/performance.md.

A row's best peer is the one whose figure is bold.
"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
WIDTH, LEFT, ROW, LONGEST_BAR = 860, 300, 50, 260
OURS, THEIRS = "#2456d6", "#a3acbb"


def read_table():
    """Returns each row's cells, by their columns' names."""
    section = (DOCS / "performance.md").read_text().partition("## Beside the peers")[2]
    lines = re.search(r"(\|.*\n)+", section)[0].splitlines()
    header, _, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return [dict(zip(header, row, strict=True)) for row in rows]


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
    rows = read_table()
    box = f'viewBox="0 0 {WIDTH} {62 + len(rows) * ROW}" width="{WIDTH}"'
    style = 'font-family="sans-serif" font-size="14" fill="#1c2330"'
    title = "SmolVLM-256M on two cores: Glisk and the best of llama.cpp, vLLM and OpenVINO"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {box} {style}>',
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
        text(20, 32, title, 'font-size="17" font-weight="600"'),
    ]
    for index, row in enumerate(rows):
        lines += draw_row(row, 58 + index * ROW)
    (DOCS / "images" / "race.svg").write_text("\n".join([*lines, "</svg>\n"]))


if __name__ == "__main__":
    main()
