"""Makes a page's transcript a DoclingDocument, and saves its figures."""

from dataclasses import dataclass
from pathlib import Path

from docling_core.types.doc import DocItemLabel, DoclingDocument, ImageRef, Size
from PIL import Image

from glisk.documents import doctags, markdown
from glisk.documents.page import Page, Transcript
from glisk.media import files
from glisk.media.appearance import WHITE
from glisk.media.limits import MediaLimits
from glisk.media.pages import DOTS_PER_INCH
from glisk.models.transcription import Markup

NO_PAGE = (doctags.GRID, doctags.GRID)  # The size of one that could not be read.


@dataclass(frozen=True)
class RenderedPage:
    number: int  # In the output.
    document: DoclingDocument  # Of this page alone, which is its page 1.
    markup: Markup
    text: str  # As the model wrote it.
    note: str | None  # Tells the reader that something is missing. It ends `document`.
    image: Image.Image | None  # None if nothing was read.


class PageRenderer:
    """Serves one output. Figures go into `figures`, a folder beside it, unless that is None."""

    def __init__(self, markup: Markup, limits: MediaLimits, figures: Path | None) -> None:
        self._markup = markup
        self._limits = limits
        self._figures = figures
        self._number = 0

    def render(self, page: Page, transcript: Transcript) -> RenderedPage:
        # Pages keep their numbers, unless they follow another file's.
        self._number = max(page.number, self._number + 1)
        text = transcript.text
        image = files.open_page(page.blob, page.frame, WHITE, self._limits) if text else None
        width, height = image.size if image else NO_PAGE
        if self._markup is Markup.MARKDOWN:
            text = markdown.unfenced(text)
            document = markdown.parse(text)
            document.add_page(1, Size(width=width, height=height))
        else:
            document = doctags.parse(text, (width, height))
        if image and self._figures:
            self._save_figures(document, image, self._figures)
        note = None
        if transcript.problem:
            note = f"[{page.place} is incomplete: {transcript.problem}]"
            document.add_text(DocItemLabel.TEXT, note)
        return RenderedPage(self._number, document, self._markup, text, note, image)

    def _save_figures(self, document: DoclingDocument, image: Image.Image, folder: Path) -> None:
        placed = [picture for picture in document.pictures if picture.prov]
        for index, picture in enumerate(placed, 1):
            left, top, right, bottom = map(int, picture.prov[0].bbox.as_tuple())
            figure = image.crop((left, top, right + 1, bottom + 1))
            path = folder / f"page-{self._number}-figure-{index}.png"
            folder.mkdir(exist_ok=True)
            figure.save(path)
            picture.image = ImageRef(
                mimetype="image/png",
                dpi=DOTS_PER_INCH,
                size=Size(width=figure.width, height=figure.height),
                uri=Path(folder.name, path.name),
            )
