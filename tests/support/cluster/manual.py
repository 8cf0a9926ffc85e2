"""Builds a cluster of `hosts` by the steps of docs/scaling.md."""

import contextlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.cluster.hosts import Host, is_inside
from support.paths import ROOT

assert is_inside(), "Ray is to be started only in namespaces with no route out"
SECTION = (ROOT / "docs/scaling.md").read_text().partition("## A cluster")[2]
ON_THE_HEAD, ON_A_NODE = re.findall(r"```sh\n(.*?)```", SECTION, re.DOTALL)[:2]
ADDRESS_FLAG = re.search(r"`(--ray-address [^`]+)`", SECTION)[1]


class Cluster:
    """Each host gets a copy of `models`, which are folders by name, under /mnt/models."""

    def __init__(self, scratch, models, **environment):
        self._scratch, self._models, self._environment = scratch, models, environment
        self.hosts = []
        self.head = self._host("head", 2)
        self.head.run(ON_THE_HEAD)

    def join(self, name, cores=1, **environment):
        node = self._host(name, cores, **environment)
        shutil.copytree(
            self.head.folder / "home/.ray", node.folder / "home/.ray", dirs_exist_ok=True
        )
        node.run(ON_A_NODE)
        return node

    def _host(self, name, cores=1, **environment):
        host = Host(name, self._scratch, cores, **self._environment, **environment)
        self.hosts.append(host)
        host.environment |= {"HEAD": self.hosts[0].address, "OWN": host.address}
        for model, folder in self._models.items():
            shutil.copytree(folder, host.folder / "models" / model, dirs_exist_ok=True)
        return host

    @contextlib.contextmanager
    def running(self, line):
        """Yields a command on the head, with its log, and kills it if it has not ended."""
        with tempfile.NamedTemporaryFile() as log:
            process = self.head.start(f"exec {line}", stdout=log, stderr=subprocess.STDOUT)
            try:
                yield process, Path(log.name)
            finally:
                self.head.kill(process)


@contextlib.contextmanager
def cluster_with(models, **environment):
    with tempfile.TemporaryDirectory() as scratch:
        cluster = Cluster(Path(scratch), models, **environment)
        try:
            yield cluster
        finally:
            for host in cluster.hosts:
                host.power_off()
