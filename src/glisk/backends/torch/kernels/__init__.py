"""Triton kernels. Each function here has a twin in `plain` that takes the same arguments."""

from glisk.backends.torch.kernels.attention import attend
from glisk.backends.torch.kernels.delta import delta_rule
from glisk.backends.torch.kernels.experts import add_experts
from glisk.backends.torch.kernels.matmul import linear
from glisk.backends.torch.kernels.rows import act_and_mul, norm
from glisk.backends.torch.kernels.store import norm_heads, store_kv

__all__ = [
    "act_and_mul",
    "add_experts",
    "attend",
    "delta_rule",
    "linear",
    "norm",
    "norm_heads",
    "store_kv",
]
