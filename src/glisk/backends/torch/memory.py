"""How much of a GPU's memory this process may use."""

from collections.abc import Callable

import torch

# For what a profile run does not show: CUDA graphs, kernels loaded later, fragmentation.
RESERVE_BYTES = 512 << 20


class GpuMemory:
    def __init__(self, device: torch.device, utilization: float) -> None:
        self._device = device
        self._utilization = utilization

    def available_bytes(self) -> int:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self._device)
        allowed = int(total * self._utilization) - torch.cuda.memory_reserved(self._device)
        return max(0, min(free, allowed))

    def working_bytes(self, profile_run: Callable[[], None]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_reserved(self._device)
        try:
            profile_run()
        except torch.OutOfMemoryError as error:
            raise MemoryError from error
        return torch.cuda.max_memory_reserved(self._device) - before + RESERVE_BYTES
