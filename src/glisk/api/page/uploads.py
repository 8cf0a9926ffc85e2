"""Reads a file that the page uploads, with what the user chose for it."""

from typing import ClassVar

from pydantic import StrictBytes

from glisk.api import bodies
from glisk.loading.description import Job


class Upload(bodies.FormBody):
    file: StrictBytes
    name: str = "the file"
    pages: str = ""
    language: str = ""


class DocumentUpload(Upload):
    job: ClassVar = Job.DOCUMENTS


class RecordingUpload(Upload):
    job: ClassVar = Job.SPEECH
    earlier: StrictBytes = b"[]"  # The segments that the page has, as JSON.
