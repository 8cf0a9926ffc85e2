"""Reads --replicas and --ray-address."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from glisk.cluster.start import RayCluster


def cluster_of(arguments: argparse.Namespace) -> "RayCluster | None":
    """Returns where a command's models are to run, or None for its own process."""
    if arguments.replicas is None and not arguments.ray_address:
        return None
    from glisk.cluster.start import RayCluster

    return RayCluster(
        arguments.ray_address, 1 if arguments.replicas is None else arguments.replicas
    )
