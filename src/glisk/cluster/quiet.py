"""Keeps Ray from turning to any host but those of its cluster.

As of Ray 2.61, it does two things that it must not. Read both again before an upgrade.

- A head asks three cloud metadata addresses where it is running, even with usage statistics off,
  unless ~/ray_bootstrap_config.yaml exists (`get_cluster_config_to_report`).
- Its processes open a socket towards a public DNS server to learn their own address, unless
  clusters are switched off (`get_node_ip_address`). Those that are told their address work anyway.
"""

import importlib.util
import os
from pathlib import Path

from glisk.errors import InputError
from glisk.utils.extras import install_command

QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, it is read on every system.
    "RAY_SCHEDULER_EVENTS": "0",  # They would be printed to stdout, among a job's results.
    "RAY_USAGE_STATS_ENABLED": "0",
}


def import_ray_quietly() -> None:
    """Imports Ray with its usage reports and its probe off, here and in the processes it starts."""
    if not importlib.util.find_spec("ray"):
        raise InputError(f"Ray is an extra: {install_command('ray')}")
    os.environ |= QUIET
    from ray._private import ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise InputError("Ray was imported before Glisk could keep it to its cluster")


def forestall_metadata_query(home: Path) -> None:
    if not (config := home / "ray_bootstrap_config.yaml").exists():
        config.write_text("{}\n")


def token_path() -> Path:
    return Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token")
