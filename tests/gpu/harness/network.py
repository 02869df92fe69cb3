"""A private network namespace, so that nothing here can reach or be reached from outside."""

import ctypes
import os

from .process import Failure, output_of

CLONE_NEWNET = 0x40000000

# aws-ofi-nccl refuses `lo`, so it gets ofi0. Linux carries traffic to any local address over `lo`.
INTERFACES = """\
link set lo up
link add ofi0 type veth peer name ofi1
address add 198.18.0.1/32 dev ofi0
link set ofi0 up
link set ofi1 up
"""


def isolate() -> None:
    """Moves this process, and so those that it starts from now on, to a new namespace."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise Failure(
            f"cannot create a network namespace: {os.strerror(ctypes.get_errno())}. "
            "Run as root, or under `unshare --map-root-user`."
        )
    output_of("ip", "-batch", "-", stdin=INTERFACES)
