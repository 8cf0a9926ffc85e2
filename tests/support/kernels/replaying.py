"""Gives torch-cpu a GPU's course: Triton's kernels, interpreted, a warm-up, and padded replays."""

from glisk.backends.torch.graphs import GraphRunner
from glisk.backends.torch.ops import TorchOps
from glisk.loading.distributed import follower

_init = TorchOps.__init__


def init(ops, device, dtype, kernels, *rest):
    """Stands in for `TorchOps.__init__`. A replay calls its step again."""
    _init(ops, device, dtype, "triton", *rest)
    ops.needs_warm_up = True
    ops.graphs = GraphRunner(lambda: lambda step: step)


def follow(rendezvous):
    TorchOps.__init__ = init
    follower.follow(rendezvous)
