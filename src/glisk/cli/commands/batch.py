"""`glisk batch`, which asks the same of many files and writes a table."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from glisk.batch.job import BatchJob, TaskRunner, checked_output, restore_choices
from glisk.batch.runner import BatchRequest, BatchRunner
from glisk.cli import common
from glisk.cli.arguments import settings_of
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
    summary = job.run(_open_runner(job, arguments.replicas, arguments.ray_address))
    print(f"{path}: {summary}", file=sys.stderr)
    return 1 if summary.errors == summary.rows else SOME_FAILED if summary.errors else 0


@contextlib.contextmanager
def _open_runner(job: BatchJob, replicas: int | None, address: str | None) -> Iterator[TaskRunner]:
    """Starts an engine in this process, or else replicas on Ray."""
    if replicas is None and not address:
        with contextlib.closing(BatchRunner(job.settings, job.request)) as runner:
            yield runner
        return
    from glisk.cluster.start import ray_session

    replicas = 1 if replicas is None else replicas
    with ray_session(job.settings, address, replicas) as placement:
        from glisk.cluster.batching import RayRunner  # Ray may be imported only now.

        yield RayRunner(placement, replicas, job.request, job.source.root)
