"""`glisk serve`, which runs the HTTP server on one engine, on Ray, or for several models."""

import argparse
import logging
import os
from dataclasses import fields, replace

from glisk.cli.arguments import settings_of
from glisk.cli.ray_flags import cluster_of
from glisk.cli.several_models import hosting_of, names_of, serve_several
from glisk.errors import InputError
from glisk.runtime.runtime import Runtime
from glisk.server import run as serving
from glisk.server.admission import ServerLimits
from glisk.server.app import create_app
from glisk.server.origins import read_origins

log = logging.getLogger(__name__)

FLAGS_FOR_SEVERAL = ("keep_alive", "max_memory", "allow_pulls")


def run(arguments: argparse.Namespace) -> None:
    named = arguments.served or [*filter(None, [arguments.model])]
    if arguments.encoders and arguments.replicas is None:
        arguments.replicas = 1
    cluster = cluster_of(arguments)
    is_several = bool(arguments.models) or len(named) > 1 or not (named or cluster)
    if not is_several and any(getattr(arguments, flag) is not None for flag in FLAGS_FOR_SEVERAL):
        raise InputError("--keep-alive, --max-memory and --allow-pulls are for several models")
    arguments.model = next(iter(named), None)
    settings = settings_of(arguments)
    names = names_of(arguments, settings)
    inherited = os.environ.get("GLISK_API_KEY") or os.environ.get("VLLM_API_KEY")
    keys = arguments.api_key or ([inherited] if inherited else [])
    if not all(keys):
        raise InputError("--api-key is empty")
    given = {limit.name: getattr(arguments, limit.name) for limit in fields(ServerLimits)}
    limits = ServerLimits(**{name: value for name, value in given.items() if value is not None})
    origins = read_origins(arguments.allowed_origins or ())
    tls = serving.tls_options(vars(arguments))
    with serving.bind(arguments.host, arguments.port) as listener:
        listen_config = serving.ListenConfig(
            listener,
            keys,
            origins,
            arguments.shutdown_timeout,
            arguments.root_path,
            tls,
            arguments.host,
        )
        hosting = hosting_of(arguments, named) if is_several else None
        if cluster:
            cluster.serve(settings, hosting or names, arguments.encoders, limits, listen_config)
            return
        if hosting:
            serve_several(hosting, limits, listen_config)
            return
        runtime = Runtime(settings)
        backend = runtime.runner.ops.description
        context = runtime.input_processor.max_length
        log.info("Serving %s (%s, %d tokens of context)", settings.model, backend, context)
        if arguments.max_queued_requests is None:  # A GPU's batch may outgrow the default queue.
            requests = max(limits.max_queued_requests, 2 * runtime.max_num_seqs)
            limits = replace(limits, max_queued_requests=requests)
        serving.run(create_app(runtime, names, keys, limits), listen_config, runtime)
