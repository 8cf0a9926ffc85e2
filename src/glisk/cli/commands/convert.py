"""`glisk convert`, which turns documents into Markdown, HTML, JSON or text."""

import argparse
import os
import sys

from glisk.cli.arguments import settings_of
from glisk.cli.ray_flags import cluster_of
from glisk.cli.stdin import saved_if_named
from glisk.config.defaults import DOCUMENT_MODEL, SOME_FAILED
from glisk.tasks.documents.conversion import open_converter
from glisk.tasks.documents.loading import ReadingOptions
from glisk.tasks.documents.plan import plan
from glisk.utils.progress import progress

WAYS = "{text_layer} from the text layer, {model} by the model, {both} by both"


def run(arguments: argparse.Namespace) -> int:
    settings = settings_of(arguments, model=DOCUMENT_MODEL)
    with saved_if_named(arguments.inputs, settings.limits.fetch_bytes) as stdin:
        password = arguments.password or os.environ.get("GLISK_PDF_PASSWORD")
        planned = plan(
            arguments.inputs, arguments.output, arguments.to, arguments.pages, password, stdin
        )
        reading = ReadingOptions(
            text_layer=arguments.text_layer,
            max_tokens=arguments.max_tokens,
            reread=arguments.reread,
        )
        cluster = cluster_of(arguments)
        with open_converter(planned, settings, reading, arguments.overwrite, cluster) as converter:
            total = sum(len(target.pages) for target in converter.targets)
            with progress("Converting", total, logs=True) as advance:
                result = converter.run(sys.stdout, advance)
    for problem in result.problems:
        print(problem, file=sys.stderr)
    place = f"{arguments.output}: " if arguments.output else ""
    incomplete = len(result.problems) - len(result.kept)
    kept = f", {len(result.kept)} not replaced" if result.kept else ""
    ways = WAYS.format_map(result.ways)
    print(f"{place}{result.pages} pages, {incomplete} incomplete{kept}; {ways}", file=sys.stderr)
    return SOME_FAILED if result.problems else 0
