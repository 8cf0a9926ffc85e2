"""`glisk node`, which makes this machine a part of a cluster."""

import argparse

from glisk.backends.cpu.machine import default_threads
from glisk.cluster.node import start_node


def run(arguments: argparse.Namespace) -> None:
    cores = default_threads() if arguments.cores is None else arguments.cores
    start_node(arguments.address, arguments.join, cores)
