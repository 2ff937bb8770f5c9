"""How ranks find each other, through the store that torchrun keeps."""

import os
import secrets
import socket
import struct
import sys
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

_INTERFACE_SETTING = "GLOO_SOCKET_IFNAME"


def start_group(backend: str, timeout: timedelta) -> None:
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    store = dist.PrefixStore(attempt_name(store, rank, size, timeout), store)
    if backend == "gloo" and sys.platform == "linux" and (interface := shared_interface(store, rank, size)):
        os.environ.setdefault(_INTERFACE_SETTING, interface)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def attempt_name(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A new name, the same on all ranks. The store outlives a restart, with dead peers' addresses in it.

    torchrun's count of restarts will not do, since each machine keeps its own. So each rank asks under a
    name of its own, and rank 0 answers whatever it finds until all have confirmed.
    """
    own = f"sasrec-fast/{secrets.token_hex(8)}"
    if rank:
        store.set(f"sasrec-fast/asking/{rank}", own)
        name = store.get(own).decode()
        store.set(f"{name}/confirmed/{rank}", "yes")
        return name
    deadline = time.monotonic() + timeout.total_seconds()
    for other in range(1, size):
        while not store.check([f"{own}/confirmed/{other}"]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {other} has not answered")
            store.set(store.get(f"sasrec-fast/asking/{other}").decode(), own)
            time.sleep(0.005)
    return own


def shared_interface(store: dist.Store, rank: int, size: int) -> str | None:
    """The network interface that leads to the other machines, if gloo would choose one that cannot.

    gloo listens on the address of the host's name, which Debian and Ubuntu set to 127.0.1.1.
    """
    own = _address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", own)
    addresses = (store.get(f"address/{other}").decode() for other in range(size))
    outer = next(filter(_is_outer, addresses), None)
    if outer is None or _is_outer(_address_towards(socket.gethostname())):
        return None
    return _interface_with(own if _is_outer(own) else _address_towards(outer))


def _is_outer(address: str) -> bool:
    return not address.startswith("127.")


def _address_towards(host: str) -> str:
    """Ours on the route to `host`, or loopback if IPv4 has none. Connecting a UDP socket sends nothing."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return probe.getsockname()[0]
    return "127.0.0.1"


def _interface_with(address: str) -> str | None:
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                answer = fcntl.ioctl(probe, 0x8915, struct.pack("256s", name.encode()))  # SIOCGIFADDR
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None
