"""Draws a `Report` as one image: a panel for each file, then the positions."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from glisk.debug.inspection import ItemView, Report
from glisk.models.processor import Box
from glisk.prompt.layout import Placeholder
from glisk.prompt.prompt import Prompt
from glisk.utils.types import Ints

WIDTH = 1600
MARGIN = 48
GAP = 20
INNER = WIDTH - 2 * MARGIN
PAPER = "#ffffff"
INK = "#1c2330"
FAINT = "#667085"
RULE = "#d9dee7"
ACCENT = "#ff2d78"
GRID = "#ff8fb890"
SHADES = "#e3ecfa", "#f0f4fb"
AXES = {1: ["position"], 3: ["time", "row", "column"]}
AXIS_COLOURS = ["#2563eb", "#059669", "#d97706", "#9333ea"]


def _text(
    on: Image.Image,
    at: tuple[float, float],
    text: str,
    size: int = 22,
    colour: str = FAINT,
    anchor: str = "la",
) -> None:
    ImageDraw.Draw(on).text(at, text, colour, ImageFont.load_default(size), anchor)


def _heading(title: str, detail: str, size: int = 28) -> Image.Image:
    panel = Image.new("RGB", (INNER, size + 44), PAPER)
    _text(panel, (0, 0), title if len(title) < 80 else f"...{title[-77:]}", size, INK)
    _text(panel, (0, size + 12), detail)
    return panel


def _scaled(image: Image.Image, width: float, height: float) -> Image.Image:
    scale = min(width / image.width, height / image.height)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.LANCZOS)


def _token_grid(on: Image.Image, box: Box, placeholder: Placeholder) -> None:
    draw = ImageDraw.Draw(on, "RGBA")
    for x in np.linspace(box[0], box[2], placeholder.width - placeholder.row_end + 1)[1:-1]:
        draw.line((x, box[1], x, box[3]), GRID)
    for y in np.linspace(box[1], box[3], placeholder.height + 1)[1:-1]:
        draw.line((box[0], y, box[2], y), GRID)


def _image_panel(view: ItemView, preview: Image.Image) -> Image.Image:
    """Draws the file with its pieces marked, and beside it the whole of it as the tower gets it."""
    left = _scaled(preview, INNER * 0.62, 720)
    pieces = list(enumerate(zip(view.processed.boxes, view.placeholders, strict=True), 1))
    whole = view.processed.boxes.index((0, 0, 1, 1))
    tiles = [piece for piece in pieces if piece[0] != whole + 1]
    for number, (part, placeholder) in tiles or pieces:
        x, y = left.width - 1, left.height - 1
        box = part[0] * x, part[1] * y, part[2] * x, part[3] * y
        _token_grid(left, box, placeholder)
        draw = ImageDraw.Draw(left)
        draw.rectangle(box, outline=ACCENT, width=2)
        draw.rectangle((box[0], box[1], box[0] + 36, box[1] + 28), ACCENT)
        _text(left, (box[0] + 18, box[1] + 15), str(number), 20, PAPER, "mm")
    seen = Image.fromarray(view.processed.pixels[whole][0])
    right = _scaled(seen, INNER - left.width - MARGIN, max(left.height - 36, 160))
    panel = Image.new("RGB", (INNER, max(left.height, right.height + 36)), PAPER)
    panel.paste(left)
    panel.paste(right, (left.width + MARGIN, 0))
    caption = f"Piece {whole + 1}: all of it, at {seen.width}x{seen.height}"
    _text(panel, (left.width + MARGIN, right.height + 10), caption)
    return panel


def _faded(frame: Image.Image, placeholder: Placeholder, rows: Ints) -> Image.Image:
    """Draws the frame's pruned tokens pale."""
    mask = np.full(placeholder.tokens, 205, np.uint8)
    mask[rows] = 0
    cells = Image.fromarray(mask.reshape(placeholder.height, placeholder.width))
    frame.paste(PAPER, mask=cells.resize(frame.size, Image.Resampling.NEAREST))
    return frame


def _video_panel(view: ItemView) -> Image.Image:
    groups = view.processed.groups
    rows = iter(view.rows)
    columns = min(16, max(6, math.ceil(2 * math.sqrt(len(groups)))))
    step = (INNER + 6) // columns
    frames = [_scaled(Image.fromarray(group.pixels[0]), step - 6, step - 6) for group in groups]
    height = frames[0].height + 30
    panel = Image.new("RGB", (INNER, height * math.ceil(len(groups) / columns)), PAPER)
    for index, (group, frame) in enumerate(zip(groups, frames, strict=True)):
        x, y = index % columns * step, index // columns * height
        kept = next(rows) if group.kept else np.empty(0, np.int32)
        panel.paste(_faded(frame, view.placeholders[0], kept), (x, y))
        colour = INK if len(kept) else "#aab2c0"
        _text(panel, (x, y + frame.height + 3), f"{group.seconds[0]:.1f} s", 17, colour)
    return panel


def _audio_panel(view: ItemView) -> Image.Image:
    """Draws the features, low bands at the bottom, with a line where each piece begins."""
    pieces = view.processed.features
    values = np.concatenate(pieces).T[::-1]
    loudness = (values - values.min()) / max(np.ptp(values), 1e-6)
    shades = Image.fromarray((255 * (1 - loudness)).astype(np.uint8))
    panel = shades.resize((INNER, 200), Image.Resampling.BOX).convert("RGB")
    for start in np.cumsum([len(piece) for piece in pieces[:-1]]):
        x = start * INNER / values.shape[1]
        ImageDraw.Draw(panel).line((x, 0, x, panel.height), ACCENT, 2)
    return panel


def _ticks(top: int) -> range:
    power = 10 ** max(0, math.floor(math.log10(max(top, 1) / 2)))
    return range(0, top + 1, next(power * m for m in (1, 2, 5, 10) if top <= 6 * power * m))


def _position_panel(prompt: Prompt) -> Image.Image:
    """Draws one plot for each axis. Media tokens are shaded, piece by piece."""
    positions = prompt.positions / prompt.position_unit
    axes = len(positions)
    top = max(1, int(positions.max()))
    height = 260 if axes == 1 else 150
    left = 80
    panel = Image.new("RGB", (INNER, axes * (height + GAP) + 24), PAPER)
    draw = ImageDraw.Draw(panel)
    across = (INNER - left - 30) / len(prompt)
    for axis, values in enumerate(positions):
        bottom = axis * (height + GAP) + height + 10
        up = height / top
        for number, span in enumerate(prompt.spans):
            box = left + span.start * across, bottom - height, left + span.stop * across, bottom
            draw.rectangle(box, SHADES[number % 2])
        for tick in _ticks(top):
            y = bottom - tick * up
            draw.line((left, y, left + len(prompt) * across, y), RULE)
            _text(panel, (left - 12, y), str(tick), 18, anchor="rm")
        points = np.stack([left + (np.arange(len(values)) + 0.5) * across, bottom - values * up], 1)
        draw.line(points.ravel().tolist(), AXIS_COLOURS[axis % 4], 2)
        name = AXES[axes][axis] if axes in AXES else f"axis {axis}"
        _text(panel, (left + 12, bottom - height + 6), name, 22, AXIS_COLOURS[axis % 4])
    for tick in _ticks(len(prompt)):
        _text(panel, (left + tick * across, panel.height - 22), str(tick), 18, anchor="ma")
    return panel


def _stacked(panels: Sequence[Image.Image]) -> Image.Image:
    sheet = Image.new("RGB", (WIDTH, sum(p.height + GAP for p in panels) + 2 * MARGIN - GAP), PAPER)
    y = MARGIN
    for panel in panels:
        sheet.paste(panel, (MARGIN, y))
        y += panel.height + GAP
    return sheet


def draw(report: Report) -> Image.Image:
    panels = [_heading(report.model, report.summary, 36)]
    for view in report.views:
        panels.append(_heading(view.name, view.summary))
        if view.preview:
            panels.append(_image_panel(view, view.preview))
        elif view.processed.groups:
            panels.append(_video_panel(view))
        if view.processed.features:
            panels.append(_audio_panel(view))
    heading = _heading("Positions", "Along the prompt, by token. Each shaded band is one piece.")
    return _stacked([*panels, heading, _position_panel(report.prompt)])
