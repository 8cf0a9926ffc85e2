"""Draws docs/images/race.svg from the table under "Beside llama.cpp" in docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
WIDTH, LEFT, ROW = 860, 330, 50
COLOURS = {"Glisk": "#2456d6", "llama.cpp": "#a3acbb"}


def text(x, y, content, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(content)}</text>'


def main():
    section = (
        (DOCS / "performance.md")
        .read_text()
        .partition("## Beside llama.cpp")[2]
        .partition("\n## ")[0]
    )
    rows = [
        line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")
    ][1:]
    parts = [text(20, 32, "SmolVLM-256M on two cores", 'font-size="17" font-weight="600"')]
    for i, (name, colour) in enumerate(COLOURS.items()):
        parts.append(f'<rect x="{LEFT + 90 * i}" y="20" width="14" height="14" fill="{colour}"/>')
        parts.append(text(LEFT + 90 * i + 20, 32, name))
    for number, (name, *cells) in enumerate(rows):
        y = 58 + number * ROW
        values = [float(re.match(r"[\d.]+", cell.replace(",", ""))[0]) for cell in cells[:2]]
        parts += [
            text(20, y + 21, name),
            text(WIDTH - 20, y + 21, cells[2], 'text-anchor="end" font-weight="600"'),
        ]
        for i, colour in enumerate(COLOURS.values()):
            length = max(2, 320 * values[i] / max(values))
            parts.append(
                f'<rect x="{LEFT}" y="{y + 18 * i}" width="{length:.0f}" '
                f'height="15" fill="{colour}"/>'
            )
            parts.append(text(LEFT + length + 8, y + 18 * i + 12, cells[i], 'font-size="13"'))
    box = f'viewBox="0 0 {WIDTH} {62 + len(rows) * ROW}" width="{WIDTH}"'
    style = 'font-family="sans-serif" font-size="14" fill="#1c2330"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {box} {style}>',
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
    ]
    (DOCS / "images" / "race.svg").write_text("\n".join([*lines, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
