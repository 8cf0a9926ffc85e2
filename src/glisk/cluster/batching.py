"""Answers a batch's tasks on Ray Data. Rows come back in order, for the command to write."""

import json
import logging
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import ray
import ray.data
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from glisk.batch.runner import BatchRequest, BatchRunner
from glisk.batch.task import BatchTask, TaskResult, WriteResult
from glisk.cluster.ranks import RayLauncher
from glisk.cluster.start import Placement
from glisk.errors import EngineError, GliskError, InputError, ModelError, one_line

# Tasks in one call of a replica. More would batch better, but more would be lost to a kill.
MAX_GROUP_TASKS = 16
MAX_RETRIES = 5  # Of a group whose replica died. A file that kills every replica must end the job.


class BatchWorker:
    """A Ray Data actor with one engine. It checks that its node can read the path `needed`."""

    def __init__(self, placement: Placement, request: BatchRequest, needed: str) -> None:
        self._fault = ""
        try:
            settings = placement.enter()
            if not Path(needed).exists():
                raise InputError(f"a node cannot read {needed}; put the input on a shared disk")
            self._runner = BatchRunner(settings, request, RayLauncher(placement))
        except GliskError as error:
            self._fault = str(error)

    def __call__(self, group: pyarrow.Table) -> pyarrow.Table:
        rows: list[TaskResult] = []
        if not self._fault:
            tasks = map(pickle.loads, group["task"].to_pylist())
            self._runner.run(tasks, len(group), rows.append)
        return pyarrow.table({"rows": [json.dumps(rows)], "fault": [self._fault]})


def _grouped(placement: Placement) -> dict[str, Any]:
    """Reserves room for a new replica and for the ranks that it will start."""
    group = ray.util.placement_group(placement.bundles, "PACK")
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
    return {"scheduling_strategy": strategy}


@dataclass(frozen=True)
class RayRunner:
    """The `TaskRunner` that spreads tasks over replicas."""

    placement: Placement
    replicas: int
    request: BatchRequest
    needed: str  # A path that the command can read, and that each node therefore has to.

    def run(self, tasks: Iterable[BatchTask], count: int, write: WriteResult) -> None:
        placement = self.placement
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        size = max(1, min(MAX_GROUP_TASKS, count // (2 * self.replicas)))
        remaining = iter(tasks)
        groups: list[Any] = []
        while group := [pickle.dumps(task) for task in islice(remaining, size)]:
            groups.append(ray.put(pyarrow.table({"task": group})))  # Ray spills them to disk.
        worker: Any = BatchWorker
        answered: Any = ray.data.from_arrow_refs(groups).map_batches(
            worker,
            batch_size=None,
            batch_format="pyarrow",
            fn_constructor_args=(placement, self.request, self.needed),
            compute=ray.data.ActorPoolStrategy(size=self.replicas),
            ray_remote_args_fn=partial(_grouped, placement)
            if placement.settings.ranks > 1
            else None,
            max_restarts=-1,
            max_task_retries=MAX_RETRIES,
            **placement.resources,
        )
        try:
            tables = answered.iter_batches(
                batch_size=None, batch_format="pyarrow", prefetch_batches=0
            )
            for table in tables:
                for result in table.to_pylist():
                    if result["fault"]:
                        raise ModelError(result["fault"])
                    for entry in json.loads(result["rows"]):
                        write(TaskResult(*entry))
        except RayError as error:
            raise EngineError(
                f"a replica failed, and running this again will resume: {one_line(error)}"
            ) from error
