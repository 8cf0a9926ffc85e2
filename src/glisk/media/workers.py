"""The processes in which files are decoded. Each kind of file has its own pool."""

import os

from glisk.media.blob import Blob
from glisk.media.formats import format_of
from glisk.media.limits import MediaLimits
from glisk.utils.interrupts import Interrupt
from glisk.utils.workers.pool import JobLimits, WorkerPool

DECODERS = max(4, (os.cpu_count() or 1) // 2)  # Files of one kind that are decoded concurrently.
SPARE_WORKERS = 2  # For reading headers meanwhile.
PAGE_PIXELS = 16_000_000

IMAGE_WORKERS = WorkerPool(DECODERS + SPARE_WORKERS, repeatable=True)
DOCUMENT_WORKERS = WorkerPool(DECODERS + SPARE_WORKERS, repeatable=True)
VIDEO_WORKERS = WorkerPool(DECODERS + SPARE_WORKERS, repeatable=True)
# A stream holds its worker for as long as it lasts, so it takes none that requests need.
STREAM_WORKERS = WorkerPool(1024)
FOR_EVER_SECONDS = 1e9


def page_job_limits(
    blob: Blob, limits: MediaLimits, interrupt: Interrupt, pixels: int = 0, memory: int = 0
) -> JobLimits:
    """Returns the limits for an image or a page that declares so many pixels and bytes."""
    name = format_of(blob.head)
    seconds = limits.page_seconds * max(1, pixels // PAGE_PIXELS)
    return JobLimits(
        "the PDF" if name == "PDF" else f"the {name} image",
        min(seconds, limits.decode_seconds),
        memory + limits.decoder_bytes,
        interrupt,
    )


def video_job_limits(
    limits: MediaLimits, interrupt: Interrupt, subject: str = "video"
) -> JobLimits:
    return JobLimits(f"the {subject}", limits.decode_seconds, limits.decoder_bytes, interrupt)


def stream_job_limits(limits: MediaLimits, interrupt: Interrupt) -> JobLimits:
    return JobLimits("the stream", FOR_EVER_SECONDS, 2 * limits.decoder_bytes, interrupt)
