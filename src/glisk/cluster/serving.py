"""Deploys replicas and encoders, and serves the API in front of them."""

import hashlib
import logging
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from glisk.api.dialects import DIALECTS
from glisk.cluster.encoders import start_encoders
from glisk.cluster.front import HostingReplicaHandler, ReplicaHandler
from glisk.cluster.placement import Placement, for_node
from glisk.cluster.replica import EngineReplica, HostingReplica
from glisk.errors import ModelError, one_line
from glisk.server.admission import ServerLimits
from glisk.server.hosting.handler import Hosting
from glisk.server.routes import build_app
from glisk.server.run import ListenConfig, run

log = logging.getLogger(__name__)
QUIET: Any = {"log_level": "ERROR", "enable_access_log": False}


def serve_replicas(
    placement: Placement,
    replicas: int,
    encoders: int,
    models: Sequence[str] | Hosting,
    limits: ServerLimits,
    listen_config: ListenConfig,
) -> None:
    """Serves several models, or the one of `placement` under its names."""
    workers = start_encoders(placement, encoders)
    own = placement.settings
    if isinstance(models, Hosting):
        hosting = models.with_settings(lambda each: for_node(each, own.device, own.threads))
        kinds: Any = HostingReplica, HostingReplicaHandler
        arguments: Any = placement, hosting, limits, replicas
    else:
        kinds = EngineReplica, ReplicaHandler
        arguments = placement, models, limits, workers
    replica_type, handler_type = kinds
    serve.start(proxy_location="Disabled", logging_config=QUIET)
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    grouping: dict[str, Any] = {}
    if placement.settings.ranks > 1:
        grouping["placement_group_bundles"] = placement.bundles
        grouping["placement_group_strategy"] = "PACK"
    deployment: Any = serve.deployment(
        replica_type,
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
        serve.RunTarget(deployment.bind(*arguments, number), f"{prefix}-{number}", None)
        for number in range(replicas)
    ]
    try:
        handles = _deployed(targets, workers)
        message = "Serving on %d replicas and %d encoders, of %s threads each"
        log.info(message, replicas, encoders, own.threads)
        total = replace(limits, max_queued_requests=limits.max_queued_requests * replicas)
        app = build_app(handler_type(handles, total), DIALECTS, listen_config.api_keys)
        run(app, listen_config)
    finally:
        for target in targets:
            serve.delete(target.name, _blocking=False)


def _deployed(targets: Sequence[Any], encoders: Sequence[Any]) -> Sequence[Any]:
    """Returns the replicas' handles once all are running, or raises the fault of any."""
    try:
        handles = serve.run_many(targets)
    except RuntimeError as error:
        raise ModelError(f"the replicas did not start: {one_line(error)}") from error
    faults = [handle.fault.remote().result() for handle in handles]
    faults += ray.get([encoder.fault.remote() for encoder in encoders])
    if fault := next(filter(None, faults), None):
        raise ModelError(fault)
    return handles
