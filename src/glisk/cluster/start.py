"""Starts Ray on this machine, or joins a cluster.

As of Ray 2.61, a head process does two things that a local start must not. Read both again before
allowing a newer version.

- It asks three cloud metadata addresses where it is running, even with usage statistics off, unless
  ~/ray_bootstrap_config.yaml exists (`get_cluster_config_to_report`). So Ray's own processes get a
  home folder that has one, and the workers get the real one back.
- It opens a socket towards a public DNS server to learn its own address, and then listens there,
  unless clusters are switched off (`get_node_ip_address`).
"""

import contextlib
import importlib.util
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from glisk.backends.cpu.machine import default_threads
from glisk.backends.names import INTEGER_DTYPES, gpu_index
from glisk.backends.selector import resolve_device
from glisk.config.checks import require_int
from glisk.config.settings import Settings
from glisk.errors import InputError, one_line
from glisk.loading.load import load_input_processor, open_checkpoint

log = logging.getLogger(__name__)

LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, it is read on every system.
    "RAY_USAGE_STATS_ENABLED": "0",
}


@dataclass(frozen=True)
class Placement:
    """What each worker is started with."""

    settings: Settings
    folder: str  # Relative paths are the command's.

    @property
    def resources(self) -> dict[str, Any]:
        return {"num_cpus": self.settings.threads, "num_gpus": int(self.settings.device == "cuda")}

    @property
    def bundles(self) -> list[dict[str, float]]:
        """What a replica's ranks need together."""
        each = {"CPU": self.resources["num_cpus"], "GPU": self.resources["num_gpus"]}
        return [{kind: count for kind, count in each.items() if count}] * self.settings.ranks

    def enter(self) -> Settings:
        """Moves a worker into the command's folder, if it has it, and returns the settings."""
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        return self.settings


def _start_locally(cpus: int, home: Path) -> None:
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Ray would keep its access token in the home folder, where the workers would then miss it.
    token = home / "token"
    real = str(Path.home())
    token.write_text(secrets.token_hex(32))
    os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    # Python finds packages that were installed for the user through the home folder too.
    os.environ |= LOCAL | {"PYTHONUSERBASE": importlib.import_module("site").getuserbase()}
    import ray
    from ray._private import ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise InputError("Ray was imported before Glisk could keep it to this machine")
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
    if not importlib.util.find_spec("ray"):
        raise InputError("--replicas needs Ray; install Glisk with its ray extra")
    if gpu_index(settings.device) is not None:
        raise InputError("Ray chooses the GPUs; use --device cuda, with CUDA_VISIBLE_DEVICES")
    # Most faults in a model or an option show here, before anything is started.
    load_input_processor(open_checkpoint(settings, weights=address is None), settings)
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
            chosen = replace(settings, device=device, threads=threads, use_tqdm_on_load=False)
            yield Placement(chosen, str(Path.cwd()))
        finally:
            ray.shutdown()
