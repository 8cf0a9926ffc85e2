"""How much of a GPU's memory this process may use."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from glisk.backends.cpu import machine
from glisk.backends.torch.capture import empty_cache

# For what a profile run does not show: the smaller graphs, kernels loaded later, fragmentation.
RESERVE_BYTES = 512 << 20
HOST_SHARE = 1 / 16  # Of shared memory, left to the system and the decoders of files.


@dataclass(frozen=True)
class GpuMemory:
    """Measures a GPU's memory."""

    device: torch.device
    utilization: float
    is_integrated: bool = False  # It shares the host's, as a DGX Spark or a Jetson does.

    def available_bytes(self) -> int:
        empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        if self.is_integrated:  # CUDA counts cached files as used, though the system drops them.
            free = machine.available_bytes() - int(total * HOST_SHARE)
        allowed = int(total * self.utilization) - torch.cuda.memory_reserved(self.device)
        return max(0, min(free, allowed))

    def working_bytes(self, run: Callable[[], None], drop_graphs: Callable[[], None]) -> int:
        """Returns a profile run's peak, and the memory of the graphs that it records. Other steps
        cannot use that, so it counts on top.
        """
        before = self._bytes_in_use()
        torch.cuda.reset_peak_memory_stats(self.device)
        try:
            run()
            peak = torch.cuda.max_memory_reserved(self.device)
            with_graphs = self._bytes_in_use()
        except torch.OutOfMemoryError as error:
            raise MemoryError from error
        finally:
            drop_graphs()  # They refer to the run's own caches.
        return peak - before + with_graphs - self._bytes_in_use() + RESERVE_BYTES

    def _bytes_in_use(self) -> int:
        empty_cache()
        return torch.cuda.memory_reserved(self.device)
