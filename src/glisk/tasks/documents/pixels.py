"""Decodes pages within the limits on media."""

from typing import NamedTuple

from PIL import Image

from glisk.inputs.lazy_data import DataBudget
from glisk.media.appearance import WHITE
from glisk.media.files import StoredImage
from glisk.media.limits import MediaLimits
from glisk.tasks.documents.page import Page
from glisk.utils.interrupts import Interrupt

MAX_SIZE = (4096, 4096)  # No page of a PDF is larger, and no model sees more.


class PageDecoder(NamedTuple):
    limits: MediaLimits
    budget: DataBudget
    interrupt: Interrupt

    def decode(self, page: Page) -> Image.Image:
        stored = StoredImage(page.blob, page.frame, self.limits, self.interrupt)
        with self.budget.reserved(stored.peak_bytes, self.interrupt):
            image = stored.decode(WHITE)
            image.thumbnail(MAX_SIZE)
        return image
