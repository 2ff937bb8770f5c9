"""What a container or a job may use, from Linux's control groups. The host's own figures do not show it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNTS = Path("/sys/fs/cgroup")

# In versions 2 and 1.
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
_MEMORY_FILES = {"memory.max": ("anon", "shmem"), "memory.limit_in_bytes": ("total_rss", "total_shmem")}


def cpu_quota() -> float | None:
    """In cores."""
    quotas = []
    for group in _groups("cpu"):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas, default=None)


def memory_left(own: int) -> int | None:
    """Bytes under the tightest limit, with at least `own` in use. Cached files give way, so do not count."""
    left = []
    for group in _groups("memory"):
        usage: dict[str, str] = {}
        with suppress(OSError):
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        for name, kinds in _MEMORY_FILES.items():
            with suppress(OSError, ValueError):
                used = max(own, sum(int(usage.get(kind, 0)) for kind in kinds))
                left.append(int((group / name).read_text()) - used)
    return min(left, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and those above it, each of which may set a limit.

    A container may see the host's name for its group, and have that group mounted as the root.
    """
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, own = MOUNTS / controller if controllers else MOUNTS, PurePosixPath(name.lstrip("/"))
                yield from (mount / group for group in (own, *own.parents))
