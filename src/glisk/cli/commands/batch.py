"""`glisk batch`, which asks the same of many files and writes a table."""

import argparse
import sys

from glisk.batch.job import BatchJob, checked_output, restore_choices
from glisk.batch.runner import BatchRequest
from glisk.batch.running import open_runner
from glisk.cli import common
from glisk.cli.arguments import settings_of
from glisk.cli.ray_flags import cluster_of
from glisk.config.defaults import SOME_FAILED
from glisk.inputs.conversation import PromptOptions


def run(arguments: argparse.Namespace) -> int:
    path = checked_output(arguments.output)
    restore_choices(arguments, path)
    settings = settings_of(arguments)
    request = BatchRequest(
        arguments.prompt,
        arguments.system,
        common.sampling_params(arguments),
        PromptOptions(media_io_kwargs=common.media_io_kwargs(arguments)),
        confidence=bool(arguments.confidence),
        captioner_options=common.captioner_options(arguments),
        encoding=arguments.encoding,
    )
    job = BatchJob(arguments, path, settings, request)
    summary = job.run(open_runner(job.settings, job.request, cluster_of(arguments)))
    print(f"{path}: {summary}", file=sys.stderr)
    return 1 if summary.errors == summary.rows else SOME_FAILED if summary.errors else 0
