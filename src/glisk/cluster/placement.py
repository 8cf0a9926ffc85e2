"""What Ray is asked for, for each of its workers."""

import contextlib
import os
import socket
from dataclasses import dataclass, replace
from typing import Any

from glisk.config.settings import Settings
from glisk.errors import GliskError


@dataclass(frozen=True)
class Placement:
    """What each worker is started with."""

    settings: Settings
    folder: str  # Relative paths are the command's.
    is_local: bool  # Whether Ray was started for this command, on its machine.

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

    def at_node(self, error: GliskError) -> str:
        """Returns an error's message, which in a cluster names the node that this runs on."""
        return str(error) if self.is_local else f"on {node_name()}: {error}"


def node_name() -> str:
    import ray

    address: Any = ray.util.get_node_ip_address
    return f"{socket.gethostname()} ({address()})"


def for_node(settings: Settings, device: str, threads: int | None) -> Settings:
    """Returns a model's settings for a worker, which may not have the chat template's file."""
    template = settings.chat_template_text()
    return replace(
        settings, device=device, threads=threads, chat_template=template, use_tqdm_on_load=False
    )
