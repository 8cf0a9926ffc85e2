"""Runs a command in a network namespace that has only loopback: python isolated.py COMMAND...

Whatever Ray might try, it can then reach nothing.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
SET_FLAGS, UP = 0x8914, 1


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def obstacle():
    """Why there can be no such namespace here, if there cannot."""
    try:
        done = subprocess.run([sys.executable, __file__, "true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return done.stderr.strip().rpartition("\n")[2] if done.returncode else None


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        os.execvp("unshare", [*UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]])
    if not is_isolated():
        sys.exit("a new namespace has other interfaces than loopback")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execvp(sys.argv[2], sys.argv[2:])
