"""`glisk search`, which finds photos, moments and pages in a folder."""

import argparse
import json
import sys
from pathlib import Path

from glisk.cli.arguments import settings_of
from glisk.cli.ray_flags import cluster_of
from glisk.config.defaults import EMBEDDING_MODEL, TEXT_EMBEDDING_MODEL
from glisk.errors import InputError
from glisk.tasks.output.files import require_not_input
from glisk.tasks.output.guard import GuardedOutput
from glisk.tasks.search import sheet
from glisk.tasks.search.reader import ReadingOptions
from glisk.tasks.search.results import SearchResult
from glisk.tasks.search.searcher import SearchOptions, extras_of, search_folder
from glisk.utils.terminal import printable


def run(arguments: argparse.Namespace) -> None:
    settings = settings_of(arguments, model=EMBEDDING_MODEL)
    output = _checked_output(arguments) if arguments.output else None
    options = SearchOptions(
        settings,
        arguments.text_model or TEXT_EMBEDDING_MODEL,
        ReadingOptions(extras_of(speech=arguments.speech, ocr=arguments.ocr), arguments.encoding),
        arguments.rebuild,
        shows_progress=True,
        cluster=cluster_of(arguments),
    )
    results = search_folder(
        arguments.folder, arguments.query, arguments.like, arguments.top, options
    )
    for result in results:
        print(json.dumps(result.as_json()) if arguments.json else printable(_lines(result)))
    if not results and (arguments.query or arguments.like):
        print(f"{arguments.folder} has nothing that can be searched for that.", file=sys.stderr)
    if output:
        title = arguments.query or f"Like {arguments.like}"
        output.write(sheet.sheet(title, results, settings.limits))


def _lines(result: SearchResult) -> str:
    return f"{result.score:.2f}  {result.place}" + (
        f"\n      {result.snippet}" if result.snippet else ""
    )


def _checked_output(arguments: argparse.Namespace) -> GuardedOutput:
    path = Path(arguments.output)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError("--output is a page of thumbnails, like sheet.html; for data, use --json")
    if not (arguments.query or arguments.like):
        raise InputError("--output needs a query, or --like")
    require_not_input([path], map(Path, filter(None, [arguments.folder, arguments.like])))
    output = GuardedOutput(path, arguments.overwrite)
    output.check(sheet.OPENING)
    return output
