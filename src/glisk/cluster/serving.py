"""Deploys replicas and encoders, and serves the API in front of them."""

import hashlib
import logging
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from glisk.cluster.encoders import start_encoders
from glisk.cluster.front import create_front
from glisk.cluster.replica import Replica
from glisk.cluster.start import Placement
from glisk.errors import ModelError, one_line
from glisk.server.admission import ServerLimits
from glisk.server.run import ListenConfig, run

log = logging.getLogger(__name__)
QUIET: Any = {"log_level": "ERROR", "enable_access_log": False}


def serve_replicas(
    placement: Placement,
    replicas: int,
    encoders: int,
    names: Sequence[str],
    limits: ServerLimits,
    listen_config: ListenConfig,
) -> None:
    workers = start_encoders(placement, encoders)
    serve.start(proxy_location="Disabled", logging_config=QUIET)
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    grouping: dict[str, Any] = {}
    if placement.settings.ranks > 1:
        grouping["placement_group_bundles"] = placement.bundles
        grouping["placement_group_strategy"] = "PACK"
    deployment: Any = serve.deployment(
        Replica,
        # Serve's default of five would starve batching. The replica's own queue refuses first.
        max_ongoing_requests=limits.max_queued_requests + 16,
        ray_actor_options=placement.resources,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config=QUIET,
        **grouping,
    )
    # Applications outlive a command that is killed. Its next start replaces those of its address.
    address = f"{socket.gethostname()} {listen_config.listener.getsockname()}"
    prefix = f"glisk-{hashlib.sha256(address.encode()).hexdigest()[:8]}"
    targets = [
        serve.RunTarget(
            deployment.bind(placement, names, limits, workers, number), f"{prefix}-{number}", None
        )
        for number in range(replicas)
    ]
    try:
        try:
            handles = serve.run_many(targets)
        except RuntimeError as error:
            raise ModelError(f"the replicas did not start: {one_line(error)}") from error
        faults = [handle.fault.remote().result() for handle in handles]
        faults += ray.get([worker.fault.remote() for worker in workers])
        if fault := next(filter(None, faults), None):
            raise ModelError(fault)
        message = "Serving %s on %d replicas and %d encoders, of %s threads each"
        log.info(message, names[0], replicas, encoders, placement.settings.threads)
        total = replace(limits, max_queued_requests=limits.max_queued_requests * replicas)
        run(create_front(handles, listen_config.api_keys, total), listen_config)
    finally:
        for target in targets:
            serve.delete(target.name, _blocking=False)
