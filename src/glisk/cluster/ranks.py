"""Has Ray place a replica's ranks, on as few machines as they fit on."""

from typing import Any

import ray

from glisk.cluster.placement import Placement
from glisk.loading.distributed.follower import follow
from glisk.loading.distributed.launch import Rendezvous


class RankWorker:
    """A Ray actor that runs one follower rank. It ends with the replica that made it."""

    def run(self, placement: Placement, rendezvous: Rendezvous) -> None:
        placement.enter()
        follow(rendezvous)


class RayRankProcess:
    """The `RankProcess` of a rank that runs in a Ray actor."""

    def __init__(self, placement: Placement, rendezvous: Rendezvous) -> None:
        actor: Any = ray.remote(**placement.resources)(RankWorker)
        self._actor = actor.remote()
        self._running = self._actor.run.remote(placement, rendezvous)

    def has_ended(self) -> bool:
        ended, _ = ray.wait([self._running], timeout=0)
        return bool(ended)

    def kill(self) -> None:
        ray.kill(self._actor)


class RayLauncher:
    """A `Launcher` within a replica, whose placement group has a bundle for each rank."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    @property
    def address(self) -> str:
        node_address: Any = ray.util.get_node_ip_address
        return str(node_address())

    def device(self, first: str, rank: int) -> str:
        return self._placement.settings.device  # Ray shows each actor only its own GPU.

    def launch(self, rendezvous: Rendezvous) -> RayRankProcess:
        return RayRankProcess(self._placement, rendezvous)
