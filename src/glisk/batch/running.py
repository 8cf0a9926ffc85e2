"""Runs a batch's tasks in this process or on replicas, and gives their rows in order."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from glisk.batch.runner import BatchRequest, BatchRunner
from glisk.batch.task import BatchTask, TaskResult, WriteResult
from glisk.config.settings import Settings
from glisk.tasks.replicas import Cluster
from glisk.utils.in_order import results_in_order


class TaskRunner(NamedTuple):
    submit: Callable[[BatchTask], Future[TaskResult]]
    capacity: int

    def run(self, tasks: Iterable[BatchTask], write: WriteResult) -> None:
        results = results_in_order(map(self.submit, tasks), self.capacity)
        with contextlib.closing(results):
            for result in results:
                write(result)


@contextlib.contextmanager
def open_runner(
    settings: Settings, request: BatchRequest, cluster: Cluster | None
) -> Iterator[TaskRunner]:
    if cluster is None:
        with contextlib.closing(BatchRunner(request, settings)) as runner:
            yield TaskRunner(runner.submit, runner.capacity)
    else:
        with cluster.start(settings, partial(BatchRunner, request)) as replicas:
            yield TaskRunner(partial(replicas.submit, BatchRunner.answer), replicas.capacity)
