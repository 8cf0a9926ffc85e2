"""What the tests of the Triton kernels share."""

import torch

from glisk.backends.torch.ops import TorchOps

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def each_dtype(metafunc):
    """A `pytest_generate_tests`. The interpreter's bfloat16 arithmetic is wrong."""
    if "dtype" in metafunc.fixturenames:
        on_gpu = ["bfloat16"] * metafunc.config.getoption("--gpu")
        metafunc.parametrize("dtype", ["float32", "float16", *on_gpu])


def triton_ops(torch_device, dtype, kernels="triton"):
    torch.manual_seed(0)
    return TorchOps(torch_device.removeprefix("torch-"), dtype, kernels)


def noise(ops, *shape):
    return torch.randn(shape).to(ops.device, ops.dtype)


def assert_close(ops, ours, expected):
    bound = TOLERANCES[ops.dtype]
    torch.testing.assert_close(ours.double(), expected.double(), atol=bound, rtol=bound)
