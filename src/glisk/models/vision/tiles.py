"""The processor of families that cut an image into square tiles of one size."""

from PIL import Image

from glisk.models.processor import WHOLE, ProcessedMedia, Processor, SizeOptions, as_pixels
from glisk.prompt.layout import Layout, Placeholder

MAX_TILES = 128  # Whatever a request asks for. They would fill the context.


class TileProcessor(Processor):
    """Cuts images into tiles of `tile` pixels a side, each of which fills one `placeholder`.
    Several tiles are followed by an overview: the whole image as one more tile.
    """

    resampling = Image.Resampling.BICUBIC

    def __init__(self, tile: int, placeholder: Placeholder) -> None:
        self._tile = tile
        self._placeholder = placeholder
        self.min_image_tokens = placeholder.tokens
        self.low_detail_tokens = placeholder.tokens

    def _as_tile(self, image: Image.Image) -> Image.Image:
        return image.resize((self._tile, self._tile), self.resampling)

    def _tile_limit(self, limit: int, options: SizeOptions) -> int:
        """Lowers a number of tiles until they and the overview fit in the request's tokens."""
        if options.max_tokens:
            limit = max(1, min(limit, options.max_tokens // self._placeholder.tokens - 1))
        return min(limit, MAX_TILES)

    def _tiled(self, layout: Layout, canvas: Image.Image, overview: Image.Image) -> ProcessedMedia:
        """Cuts a canvas of whole tiles in reading order, and appends the overview as a tile."""
        side = self._tile
        columns = canvas.width // side
        rows = canvas.height // side
        cells = [(x, y) for y in range(rows) for x in range(columns)]
        crops = [(x * side, y * side, (x + 1) * side, (y + 1) * side) for x, y in cells]
        pixels = [as_pixels(canvas.crop(crop)) for crop in crops]
        pixels.append(as_pixels(self._as_tile(overview)))
        boxes = [(x / columns, y / rows, (x + 1) / columns, (y + 1) / rows) for x, y in cells]
        return ProcessedMedia(layout, pixels, [*boxes, WHOLE], tiled_size=canvas.size)
