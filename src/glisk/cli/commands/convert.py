"""`glisk convert`, which turns documents into Markdown, HTML, JSON or text."""

import argparse
import sys

from glisk.cli.arguments import settings_of
from glisk.cli.stdin import saved_if_named
from glisk.config.defaults import DOCUMENT_MODEL, SOME_FAILED
from glisk.tasks.documents.conversion import open_converter
from glisk.tasks.documents.plan import plan
from glisk.utils.progress import progress


def run(arguments: argparse.Namespace) -> int:
    settings = settings_of(arguments, model=DOCUMENT_MODEL)
    with saved_if_named(arguments.inputs, settings.limits.fetch_bytes) as stdin:
        planned = plan(arguments.inputs, arguments.output, arguments.to, arguments.pages, stdin)
        with open_converter(
            planned, settings, arguments.max_tokens, arguments.overwrite, arguments.reread
        ) as converter:
            total = sum(len(target.pages) for target in converter.targets)
            with progress("Converting", total, logs=True) as advance:
                result = converter.run(sys.stdout, advance)
    for problem in result.problems:
        print(problem, file=sys.stderr)
    place = f"{arguments.output}: " if arguments.output else ""
    incomplete = len(result.problems) - len(result.kept)
    kept = f", {len(result.kept)} not replaced" if result.kept else ""
    print(f"{place}{result.pages} pages, {incomplete} incomplete{kept}", file=sys.stderr)
    return SOME_FAILED if result.problems else 0
