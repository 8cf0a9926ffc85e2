"""`glisk info`, which shows the devices, kernels and threads that would be used."""

import argparse
import platform

import glisk
from glisk.backends.cpu import _kernels, machine
from glisk.backends.cpu.packed import cache_folder
from glisk.backends.selector import cuda_unavailable_reason, gpu_descriptions


def run(arguments: argparse.Namespace) -> None:
    print(f"glisk {glisk.__version__}, Python {platform.python_version()}, {platform.machine()}")
    obstacle = cuda_unavailable_reason()
    print(f"cuda: {obstacle or 'usable'}")
    for index, description in enumerate([] if obstacle else gpu_descriptions()):
        print(f"cuda:{index}: {description}")
    print(f"kernels: {machine.kernel_set()} (runnable: {', '.join(_kernels.runnable_sets())})")
    print(f"threads: {machine.default_threads()}")
    print(f"memory available: {machine.available_bytes() / 1e9:.1f} GB")
    print(f"packed weights: {cache_folder() or 'not kept'}")
