"""A GPU's back end without the GPU: Triton's launches are recorded, and not run."""

import functools
from typing import NamedTuple

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, KernelInterface, create_function_from_signature

from glisk.backends.torch import sampler
from glisk.backends.torch.graphs import GraphRunner
from glisk.backends.torch.ops import TorchOps
from glisk.loading import load


class Launch(NamedTuple):
    kernel: str
    variant: str  # What Triton would compile it again for.


@functools.cache
def _binder(kernel):
    """Triton's own code for telling a kernel's variants apart."""
    if not isinstance(kernel, JITFunction):
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)


class DryRun:
    """Every model that is loaded gets this back end. A replay calls its step again, and every
    token is as likely as any other.
    """

    def __init__(self, monkeypatch, device="cpu", kernels="triton", warms_up=True):
        self.launches = []
        self.captures = []  # The rows of each.

        def choose(_device, _dtype, _threads, _utilization, eager, _decode_threads):
            ops = TorchOps(device, "float32", kernels)
            ops.needs_warm_up = warms_up
            ops.graphs = None if eager else GraphRunner(lambda: self.capture)
            return ops

        start = sampler.start
        monkeypatch.setattr(load, "create_backend", choose)
        monkeypatch.setattr(KernelInterface, "__getitem__", lambda k, _: self._launcher(k))
        monkeypatch.setattr(sampler, "start", lambda x, *rest: start(torch.zeros_like(x), *rest))
        monkeypatch.setattr(TorchOps, "numpy", lambda _, x: torch.ones(x.shape).numpy())

    def capture(self, step):
        self.captures.append(len(step()))
        return step

    def _launcher(self, kernel):
        def launch(*values, **named):
            _, specialisation, options = _binder(kernel)(*values, **named)
            self.launches.append(Launch(kernel.__name__, repr((specialisation, options))))

        return launch
