"""Hosts made of namespaces, on a bridge with no route out: python hosts.py COMMAND...

The command runs in a network and a process tree of its own, so whatever it makes ends with it.
"""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

UNSHARE = "unshare --user --map-root-user --net --pid --fork --kill-child --mount-proc".split()
NETWORK = "10.77.0"
NAMES = ["head", "first", "second", "late"]
WORK = "/mnt/work"


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def is_inside():
    return os.environ.get("GLISK_TEST_BRIDGE") == NETWORK


def obstacle():
    """Why there can be no such hosts here, if there cannot."""
    trial = "ip link add name one type veth peer name other && unshare --mount --net --uts true"
    done = subprocess.run([sys.executable, __file__, "sh", "-c", trial], capture_output=True)
    return done.stderr.decode().strip().rpartition("\n")[2] if done.returncode else None


class Host:
    """It has its own address, processes, home and temporary folders. Of `scratch` it sees only
    `folder`, which is its /mnt.
    """

    def __init__(self, name, scratch, cores=1, **environment):
        self.name = name
        cpus = 2 * sorted(os.sched_getaffinity(0))
        self._cpus = ",".join(map(str, cpus[NAMES.index(name) % 2 :][:cores]))
        self.address = f"{NETWORK}.{NAMES.index(name) + 1}"
        self.folder = scratch / name
        for part in ("home", "tmp", "work"):
            (self.folder / part).mkdir(parents=True, exist_ok=True)
        self.work = self.folder / "work"
        own = {"HOME": "/mnt/home", "TMPDIR": "/mnt/tmp", "XDG_CACHE_HOME": "/mnt/home/cache"}
        own |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "LANG": "C.UTF-8"}
        self.environment = own | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"} | environment
        names = [f"{NETWORK}.{number} {each}\n" for number, each in enumerate(NAMES, 1)]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
        setup = f"""
            mount --bind {shlex.quote(str(self.folder))} /mnt
            mount -t tmpfs none {shlex.quote(str(scratch))}
            mount -t tmpfs none /dev/shm
            mount --bind /mnt/hosts /etc/hosts
            mount --bind /dev/null /etc/resolv.conf
            echo up
            while :; do sleep 1000; done
        """
        spaces = "--net --uts --mount --pid --fork --kill-child --mount-proc".split()
        self._keeper = subprocess.Popen(
            ["unshare", *spaces, "sh", "-ec", setup], stdout=subprocess.PIPE
        )
        assert self._keeper.stdout.readline() == b"up\n"
        (self._init,) = psutil.Process(self._keeper.pid).children()
        self._link = f"v{self._init.pid}"
        ip(f"link add {self._link} type veth peer name eth0 netns {self._init.pid}")
        ip(f"link set {self._link} master bridge0 up")
        self.run(f"hostname {name}; ip link set lo up; ip link set eth0 up")
        self.run(f"ip address add {self.address}/24 dev eth0")

    def start(self, line, **options):
        """Starts a line of shell."""
        enter = f"nsenter --target {self._init.pid} --net --uts --mount --pid".split()
        command = ["taskset", "-c", self._cpus, *enter, "sh", "-ec", f"cd {WORK}\n{line}"]
        return subprocess.Popen(command, env=self.environment, stdin=subprocess.DEVNULL, **options)

    def run(self, line, status=0, seconds=400):
        """Returns what a line of shell printed. Its daemons would keep a pipe open."""
        log = self.folder / f"{time.monotonic_ns()}.log"
        with log.open("w") as file:
            ended = self.start(line, stdout=file, stderr=file).wait(seconds)
        assert status in (None, ended), f"{line} gave {ended}:\n{log.read_text()[-3000:]}"
        return log.read_text()

    def kill(self, process, number=signal.SIGKILL):
        """Signals a command that `start` began with exec, and waits for its end."""
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children() if process.poll() is None else ():
                child.send_signal(number)
        process.wait(60)

    def processes(self, title):
        """Returns the daemons' processes that have this in their titles."""
        daemons = self._init.children(recursive=True)
        return [each for each in daemons if title in " ".join(_words(each)[:1])]

    def listening(self, process):
        """Returns the IPv4 addresses on which a process listens."""
        own = {path.readlink().name for path in Path(f"/proc/{process.pid}/fd").iterdir()}
        rows = (line.split() for line in self._table("tcp")[1:])
        found = (row[1][:8] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own)
        return {socket.inet_ntoa(bytes.fromhex(address)[::-1]) for address in found}

    def set_link(self, state):
        ip(f"link set {self._link} {'master bridge0' if state == 'up' else 'nomaster'}")

    def _table(self, name):
        return Path(f"/proc/{self._init.pid}/net/{name}").read_text().splitlines()

    @property
    def wire_bytes(self):
        """Those that it has received, and sent."""
        (line,) = (each for each in self._table("dev") if "eth0:" in each)
        counts = line.partition(":")[2].split()
        return int(counts[0]), int(counts[8])

    @property
    def attempts_outside(self):
        """How often anything on it has turned to an address outside the bridge's."""
        names, counts = (each.split() for each in self._table("snmp") if each.startswith("Ip:"))
        return int(counts[names.index("OutNoRoutes")])

    def power_off(self):
        if self._keeper.poll() is None:
            self._init.kill()
            self._keeper.wait()


def _words(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


if __name__ == "__main__":
    if not is_inside():
        os.environ["GLISK_TEST_BRIDGE"] = NETWORK
        os.execvp("unshare", [*UNSHARE, sys.executable, __file__, *sys.argv[1:]])
    if [*psutil.net_if_addrs()] not in ([], ["lo"]):
        sys.exit("a new namespace has other interfaces than loopback")
    ip("link set lo up")
    ip("link add bridge0 type bridge")
    ip(f"address add {NETWORK}.254/24 dev bridge0")
    ip("link set bridge0 up")
    sys.exit(subprocess.run(sys.argv[1:], check=False).returncode)
