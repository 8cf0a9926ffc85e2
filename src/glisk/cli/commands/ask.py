"""`glisk ask`, which answers one question about some files, or about the best parts of many."""

import argparse
import contextlib
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from glisk.cli import common, stdin
from glisk.cli.arguments import settings_of
from glisk.config.defaults import EMBEDDING_MODEL, STDIN, STILLS_MODEL
from glisk.config.params import SamplingParams
from glisk.config.settings import Settings
from glisk.errors import ContextLengthError, InputError, LimitError, error_context
from glisk.media import files, text
from glisk.media.blob import Blob
from glisk.media.pages import PageRanges
from glisk.utils.terminal import without_controls

SHORT_CHARACTERS = 1000  # A text of no more is always shown whole.


class NamedPart(NamedTuple):
    name: str
    part: common.Part


def run(arguments: argparse.Namespace) -> None:
    question = arguments.question
    if len(question) < 250 and Path(question).suffix and Path(question).is_file():
        raise InputError(f"{question} is a file; put a question after the files")
    settings = settings_of(arguments)
    keys = common.part_keys(arguments)
    params = common.sampling_params(arguments)
    is_implied = not arguments.files and question != STDIN and stdin.is_piped()
    names = [STDIN] if is_implied else arguments.files
    folders = [name for name in names if name != STDIN and os.path.isdir(name)]  # noqa: PTH112
    with stdin.saved_if_named([*names, question], settings.limits.fetch_bytes) as piped:
        given = []
        for name in (name for name in names if name not in folders):
            if not (piped and name == STDIN):
                given.append(NamedPart(name, common.file_part(name, keys, arguments.encoding)))
            elif piped.stat().st_size or not is_implied:  # Many programs leave an empty pipe open.
                given.append(NamedPart("stdin", common.piped_part(piped, keys, arguments.encoding)))
        if piped and question == STDIN:
            with error_context("stdin"):
                question = text.read_text("stdin", Blob(piped), arguments.encoding).strip()
        with contextlib.ExitStack() as stack:
            if not arguments.model and _are_stills([part for _, part in given]):
                settings = replace(settings, model=STILLS_MODEL)
            assistant = common.Assistant(arguments, settings, stack)
            given = [
                NamedPart(name, each)
                for name, part in given
                for each in assistant.with_transcripts([part])
            ]
            Question(question, assistant, arguments, settings, params).answer(given, folders)


def _are_stills(parts: list[common.Part]) -> bool:
    """Returns whether there are files, and each is known to be a picture or a document."""
    media = [part for part in parts if not isinstance(part, str)]
    kinds = {part["type"] if isinstance(part, dict) else part.stated_kind for part in media}
    return kinds == {"image"}


class Question(NamedTuple):
    text: str
    assistant: common.Assistant
    arguments: argparse.Namespace
    settings: Settings
    params: SamplingParams

    def answer(self, given: list[NamedPart], folders: list[str]) -> None:
        """Shows the model everything, or if that is too much, the best parts of the long files."""
        if not folders:
            try:
                self._ask([part for _, part in given])
                return
            except (ContextLengthError, LimitError):
                if not any(self._long_source(part) for _, part in given):
                    raise
        self._answer_from_excerpts(given, folders)

    def _ask(self, parts: list[common.Part]) -> None:
        self.assistant.answer([common.user_message(parts, self.text)], self.params)

    def _long_source(self, part: common.Part) -> str | Blob | None:
        """Returns a long text, or a document of several pages."""
        if isinstance(part, str):
            return part if len(part) > SHORT_CHARACTERS else None
        blob = self.assistant.blob_of(part)
        is_long = (
            blob
            and files.is_still(blob)
            and len(files.chosen_pages(blob, None, self.settings.limits)) > 1
        )
        return blob if is_long else None

    def _answer_from_excerpts(self, given: list[NamedPart], folders: list[str]) -> None:
        from glisk.cli.excerpts import best_excerpts
        from glisk.tasks.search.reader import ReadingOptions
        from glisk.tasks.search.searcher import SearchOptions, extras_of

        arguments = self.arguments
        long = [self._long_source(part) for _, part in given]
        sources = {name: source for (name, _), source in zip(given, long, strict=True) if source}
        short = [part for (_, part), source in zip(given, long, strict=True) if not source]
        if folders and arguments.pages:
            raise InputError("--pages is for files, and not for a folder")
        extras = extras_of(speech=bool(arguments.transcribe), ocr=arguments.ocr)
        pages = PageRanges.parse(arguments.pages) if arguments.pages else None
        options = SearchOptions(
            self.settings.for_companion(EMBEDDING_MODEL),
            reading=ReadingOptions(extras, arguments.encoding, pages),
            shows_progress=not arguments.quiet,
        )
        excerpts = best_excerpts(self.text, folders, sources, options, sees=self.assistant.sees)
        while True:
            try:
                self._ask([*(part for each in excerpts for part in each.parts), *short])
                break
            except ContextLengthError:
                excerpts.pop()
                if not excerpts:
                    raise
        places = "; ".join(each.place for each in excerpts)
        print(without_controls(f"Read only: {places}"), file=sys.stderr)
