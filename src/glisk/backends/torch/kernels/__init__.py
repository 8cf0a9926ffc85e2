"""Triton kernels. Each function here has a twin in `plain` that takes the same arguments."""

from glisk.backends.torch.kernels.attention import attend
from glisk.backends.torch.kernels.delta import delta_rule
from glisk.backends.torch.kernels.experts import add_experts
from glisk.backends.torch.kernels.matmul import multiply
from glisk.backends.torch.kernels.rows import gate, norm
from glisk.backends.torch.kernels.store import norm_heads, store_kv

__all__ = [
    "add_experts",
    "attend",
    "delta_rule",
    "gate",
    "multiply",
    "norm",
    "norm_heads",
    "store_kv",
]
