"""Triton kernels. Each function here has a twin in `plain` that takes the same arguments."""

from glisk.backends.torch.kernels.attention import attend
from glisk.backends.torch.kernels.delta import delta_rule
from glisk.backends.torch.kernels.rows import gate, norm
from glisk.backends.torch.kernels.store import norm_heads, store_kv

__all__ = ["attend", "delta_rule", "gate", "norm", "norm_heads", "store_kv"]
