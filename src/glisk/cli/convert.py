"""glisk convert"""

import argparse
import sys

from glisk.cli.arguments import settings_of
from glisk.config.settings import DOCUMENT_MODEL
from glisk.documents.conversion import LEAN, open_converter
from glisk.documents.plan import plan
from glisk.progress import progress

INCOMPLETE = 3  # The exit status if all was written, but some pages are marked.


def run(arguments: argparse.Namespace) -> int:
    planned = plan(arguments.inputs, arguments.output, arguments.to, arguments.pages)
    settings = settings_of(arguments, model=DOCUMENT_MODEL, **LEAN)
    with (
        open_converter(planned, settings, arguments.max_tokens, arguments.overwrite) as converter,
        progress("Converting", len(planned.pages), logs=True) as advance,
    ):
        result = converter.run(sys.stdout, advance)
    for problem in result.problems:
        print(problem, file=sys.stderr)
    place = f"{arguments.output}: " if arguments.output else ""
    print(f"{place}{result.pages} pages, {len(result.problems)} incomplete", file=sys.stderr)
    return INCOMPLETE if result.problems else 0
