"""Starts Ray on this machine, or joins a cluster."""

import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glisk.backends.cpu.machine import default_threads
from glisk.backends.names import INTEGER_DTYPES, gpu_index
from glisk.backends.selector import resolve_device
from glisk.cluster.placement import Placement, for_node
from glisk.cluster.quiet import forestall_metadata_query, import_ray_quietly, token_path
from glisk.config.checks import require_int
from glisk.config.settings import Settings
from glisk.errors import InputError, one_line
from glisk.loading.load import load_input_processor, open_checkpoint
from glisk.tasks.replicas import MakeWorker, Own, Replicas

if TYPE_CHECKING:
    from glisk.server.admission import ServerLimits
    from glisk.server.hosting.handler import Hosting
    from glisk.server.run import ListenConfig

log = logging.getLogger(__name__)


def _start_locally(cpus: int, home: Path) -> None:
    """Gives Ray's own processes `home`, so the user's gains no file. Workers get the real one."""
    forestall_metadata_query(home)
    # Ray would keep its access token in the home folder, where the workers would then miss it.
    token = home / "token"
    real = str(Path.home())
    token.write_text(secrets.token_hex(32))
    os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    # Python finds packages that were installed for the user through the home folder too.
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    import_ray_quietly()
    import ray

    os.environ["HOME"] = str(home)
    try:
        ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={
                "env_vars": {"HOME": real, "PYTHONWARNINGS": "ignore:This API is deprecated"}
            },
        )
    finally:
        os.environ["HOME"] = real


def _join(address: str) -> tuple[int, bool]:
    """Returns the smallest worker node's number of CPUs, and whether there are GPUs."""
    if token_path().exists():
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    import_ray_quietly()
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot join Ray at {address}: {one_line(error)}") from error
    list_nodes: Any = ray.nodes
    sizes = [int(node["Resources"].get("CPU", 0)) for node in list_nodes() if node["Alive"]]
    return min(filter(None, sizes), default=1), bool(ray.cluster_resources().get("GPU"))


@contextlib.contextmanager
def ray_session(
    settings: Settings, address: str | None, replicas: int, encoders: int = 0
) -> Iterator[Placement]:
    """Starts or joins Ray for the length of the block. By default workers share this machine's
    cores, or in a cluster each take a node or a GPU.
    """
    require_int("--replicas", replicas, 1)
    require_int("--encoders", encoders, 0)
    if gpu_index(settings.device) is not None:
        raise InputError("Ray chooses the GPUs; use --device cuda, with CUDA_VISIBLE_DEVICES")
    workers = replicas * settings.ranks + encoders
    device = settings.device
    with tempfile.TemporaryDirectory() as home:
        if address is None:
            device = resolve_device(device, settings.dtype)
            threads = settings.threads or max(1, default_threads() // workers)
            _start_locally(workers * threads, Path(home))
        else:
            node, has_gpus = _join(address)
            if device == "auto":
                device = "cuda" if has_gpus and settings.dtype not in INTEGER_DTYPES else "cpu"
            threads = settings.threads or (1 if device == "cuda" else node)
        import ray

        try:
            kind, each = ("GPU", 1) if device == "cuda" else ("CPU", threads)
            if (present := ray.cluster_resources().get(kind, 0)) < workers * each:
                lack = f"{workers} workers need {workers * each} {kind}s, and Ray has {present:g}"
                if address is None:
                    raise InputError(lack)
                log.warning("%s. Waiting for more nodes.", lack)
            chosen = for_node(settings, device, threads)
            yield Placement(chosen, str(Path.cwd()), is_local=address is None)
        finally:
            ray.shutdown()


@dataclass(frozen=True)
class RayCluster:
    """The `Cluster` of --replicas and --ray-address."""

    address: str | None
    replicas: int

    @contextlib.contextmanager
    def start(self, settings: Settings, make: MakeWorker[Own]) -> Iterator[Replicas[Own]]:
        with ray_session(settings, self.address, self.replicas) as placement:
            from glisk.cluster.pool import open_pool  # Ray may be imported only now.

            with open_pool(placement, self.replicas, make) as pool:
                yield pool

    def serve(
        self,
        settings: Settings,
        models: "Sequence[str] | Hosting",
        encoders: int,
        limits: "ServerLimits",
        listen_config: "ListenConfig",
    ) -> None:
        """Serves several models, or that of `settings` under its names, until a signal comes."""
        from glisk.server.hosting.handler import Hosting

        if not isinstance(models, Hosting):  # Most faults show here, before anything is started.
            load_input_processor(open_checkpoint(settings, weights=not self.address), settings)
        elif encoders or any(offer.settings.ranks > 1 for offer in models.chosen):
            raise InputError("on Ray, encoders and several GPUs a replica are for one model")
        with ray_session(settings, self.address, self.replicas, encoders) as placement:
            from glisk.cluster.serving import serve_replicas

            serve_replicas(placement, self.replicas, encoders, models, limits, listen_config)
