"""The transports under comparison, each defined by the environment that selects it."""

from dataclasses import dataclass

# NCCL_SOCKET_NTHREADS and NCCL_NSOCKS_PERTHREAD, besides the default of no helper thread.
SOCKET_SETTINGS = [(1, 1), (2, 1), (4, 1), (4, 2), (8, 1), (8, 2)]


@dataclass(frozen=True)
class Contender:
    name: str
    env: dict[str, str]

    @property
    def net(self) -> str:
        return self.env["NCCL_NET"]

    def with_env(self, env: dict[str, str]) -> "Contender":
        return Contender(self.name, self.env | env)


def plugin(name: str, library: str) -> Contender:
    net = "Socket" if library == "none" else "Libfabric"
    return Contender(name, {"NCCL_NET_PLUGIN": library, "NCCL_NET": net})


SOCKET = plugin("Socket", "none")

TUNED_SOCKETS = [
    plugin(f"Socket {threads}x{sockets}", "none").with_env(
        {"NCCL_SOCKET_NTHREADS": str(threads), "NCCL_NSOCKS_PERTHREAD": str(sockets)}
    )
    for threads, sockets in SOCKET_SETTINGS
]
