"""Makes this machine the head or a node of a cluster, with Ray's token on."""

import os
import secrets
import socket
from pathlib import Path
from typing import Any

from glisk.cluster.quiet import forestall_metadata_query, import_ray_quietly, token_path
from glisk.errors import InputError, one_line

PORT = 6379


def start_node(address: str, head: str | None, cores: int) -> None:
    """Starts Ray's daemons at this machine's `address`. Without a `head` it becomes one."""
    _require_own(address)
    os.environ["RAY_AUTH_MODE"] = "token"
    import_ray_quietly()
    words = ["--node-ip-address", address, "--num-cpus", str(cores)]
    if head:
        _require_token()
        words += ["--address", head if ":" in head else f"{head}:{PORT}"]
    else:
        _make_token()
        forestall_metadata_query(Path.home())
        words += ["--head", "--port", str(PORT), "--include-dashboard=false"]
    _ray_start(words, address)


def _require_own(address: str) -> None:
    try:
        socket.create_server((address, 0)).close()
    except OSError as error:
        raise InputError(
            f"{address} is not an address of this machine: {error.strerror}"
        ) from error


def _require_token() -> None:
    if not (token_path().exists() or os.environ.get("RAY_AUTH_TOKEN")):
        raise InputError(f"copy the head's {token_path()} to this machine first")


def _make_token() -> None:
    if not (path := token_path()).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_text(secrets.token_hex(32))


def _ray_start(words: list[str], address: str) -> None:
    """Runs `ray start`, which has to think that clusters are on, but is spared the probe."""
    from ray._private import ray_constants, services
    from ray.scripts import scripts

    ray_constants.ENABLE_RAY_CLUSTER = True
    lookups: Any = services
    lookups.node_ip_address_from_perspective = lambda _=None: address
    try:
        scripts.start.main(words, standalone_mode=False)
    except Exception as error:  # Ray raises many kinds, among them plain ones.
        raise InputError(f"Ray did not start: {one_line(error)}") from error
