"""Makes a page's text a DoclingDocument, and cuts out its figures."""

from dataclasses import dataclass
from pathlib import Path

from docling_core.types.doc import DocItemLabel, DoclingDocument, ImageRef, Size
from PIL import Image

from glisk.errors import GliskError, one_line
from glisk.media.appearance import WHITE
from glisk.media.files import StoredImage
from glisk.media.pages import DOTS_PER_INCH
from glisk.models.prompts import Markup
from glisk.runtime.runtime import Runtime
from glisk.tasks.documents import doctags, markdown
from glisk.tasks.documents.figures import Figures
from glisk.tasks.documents.page import Page, PageText
from glisk.utils.interrupts import Interrupt, never_interrupt

NO_PAGE = (doctags.GRID, doctags.GRID)  # The size of one that could not be read.


@dataclass(frozen=True)
class RenderedPage:
    number: int  # In the output.
    document: DoclingDocument  # Of this page alone, which is its page 1.
    markup: Markup
    text: str  # As the model wrote it.
    problem: str | None  # Why something is missing.
    note: str | None  # Tells the reader of the problem. It ends `document`.
    preview: Image.Image | None


class PageRenderer:
    """Renders the pages of one output. It decodes a page, within the engine's budget for pixels,
    only to add to `figures` or to make a preview of up to `preview_size`.
    """

    def __init__(
        self,
        runtime: Runtime,
        figures: Figures | None = None,
        preview_size: tuple[int, int] | None = None,
        interrupt: Interrupt = never_interrupt,
    ) -> None:
        self._markup = runtime.input_processor.ocr_prompt.markup
        self._limits = runtime.settings.limits
        self._budget = runtime.input_processor.items.budget
        self._figures = figures
        self._preview_size = preview_size
        self._interrupt = interrupt
        self._number = 0

    def render(self, page: Page, page_text: PageText) -> RenderedPage:
        """Returns the page. If its file has gone or its markup is unusable, its text stays."""
        # Pages keep their numbers, unless they follow another file's.
        self._number = max(page.number, self._number + 1)
        text, problem = page_text
        if self._markup is Markup.MARKDOWN:
            text = markdown.unfenced(text)
        picture = None
        preview = None
        try:
            if text:
                picture = StoredImage(page.blob, page.frame, self._limits, self._interrupt)
        except GliskError as error:
            problem = problem or str(error)
        document, fault = self._parse(text, picture.size if picture else NO_PAGE)
        try:
            if picture:
                preview = self._use_pixels(picture, document)
        except GliskError as error:
            fault = str(error)
        note = None
        if problem := problem or fault:
            note = f"[{page.place} is incomplete: {problem}]"
            document.add_text(DocItemLabel.TEXT, note)
        return RenderedPage(self._number, document, self._markup, text, problem, note, preview)

    def _parse(self, text: str, size: tuple[int, int]) -> tuple[DoclingDocument, str | None]:
        """Returns the document, and why it is only the bare text, if it is."""
        fault = None
        try:
            if self._markup is not Markup.MARKDOWN:
                return doctags.parse(text, size), None
            document = markdown.parse(text)
        except Exception as error:  # A model can write anything, and other libraries read it.
            fault = f"its layout could not be read ({one_line(error)})"
            document = DoclingDocument(name="Document")
            document.add_text(DocItemLabel.TEXT, text)
        document.add_page(1, Size(width=size[0], height=size[1]))
        return document, fault

    def _use_pixels(self, picture: StoredImage, document: DoclingDocument) -> Image.Image | None:
        """Adds the document's figures, and returns the preview."""
        if not (self._preview_size or (self._figures and document.pictures)):
            return None
        with self._budget.reserved(picture.peak_bytes, self._interrupt):
            image = picture.decode(WHITE)
            if self._figures:
                self._add_figures(document, image, self._figures)
            if self._preview_size:
                image.thumbnail(self._preview_size)
                return image
            image.close()
        return None

    def _add_figures(self, document: DoclingDocument, image: Image.Image, figures: Figures) -> None:
        placed = [picture for picture in document.pictures if picture.prov]
        for index, picture in enumerate(placed, 1):
            left, top, right, bottom = map(int, picture.prov[0].bbox.as_tuple())
            figure = image.crop((left, top, right + 1, bottom + 1))
            name = f"page-{self._number}-figure-{index}.png"
            figures.add(name, figure)
            picture.image = ImageRef(
                mimetype="image/png",
                dpi=DOTS_PER_INCH,
                size=Size(width=figure.width, height=figure.height),
                uri=Path(figures.folder.name, name),
            )
