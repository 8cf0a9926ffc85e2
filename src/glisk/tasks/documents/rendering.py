"""Gives a page that has been read its number, its figures and any note that it is incomplete."""

from PIL import Image

from glisk.errors import GliskError
from glisk.tasks.documents.blocks import Kind, plain
from glisk.tasks.documents.figures import Figures
from glisk.tasks.documents.model.views import View
from glisk.tasks.documents.outline import Outline
from glisk.tasks.documents.page import PageContent
from glisk.tasks.documents.pixels import PageDecoder


class PageRenderer:
    """Finishes the pages of one output, in order."""

    def __init__(self, decoder: PageDecoder, figures: Figures | None = None) -> None:
        self._decoder = decoder
        self._figures = figures
        self._outline = Outline()
        self._number = 0

    def finish(self, content: PageContent) -> None:
        """Finishes a page. If its file has gone meanwhile, its text stays."""
        # Pages keep their numbers, unless they follow another file's.
        self._number = max(content.page.number, self._number + 1)
        content.number = self._number
        self._outline.set_levels(content)
        try:
            self._add_figures(content)
        except GliskError as error:
            content.problem = content.problem or str(error)
        if content.problem:
            place = content.page.place(content.page.label)
            content.blocks.append(plain(Kind.NOTE, f"[{place} is incomplete: {content.problem}]"))

    def upright(self, content: PageContent) -> Image.Image:
        return View(self._decoder.decode(content.page)).turned(content.turn).image

    def _add_figures(self, content: PageContent) -> None:
        figures = [block for block in content.blocks if block.kind is Kind.FIGURE and block.box]
        if not (self._figures and figures):
            return
        page = View(self.upright(content))
        for index, figure in enumerate(figures, 1):
            assert figure.box
            name = f"page-{content.number}-figure-{index}.png"
            self._figures.add(name, page.part(figure.box).image)
            figure.image = f"{self._figures.folder.name}/{name}"
