"""A driver for a GPU that is not there. A launch compiles what it would run, is recorded, and does nothing.

So the real launch path can be compiled and traced on any machine, on CPU or meta tensors.
"""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from sasrec_fast.kernels.gpu import tiles

# The most that one program may use, in bytes.
SHARED_MEMORY = {"sm_75": 65_536, "sm_80": 166_912, "sm_89": 101_376, "sm_90": 232_448, "gfx942": 65_536}


class Launch(NamedTuple):
    kernel: Any  # Triton's metadata: name, hash, shared, ...
    binary: bytes
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]


class Usage(NamedTuple):
    registers: int
    spilled: int  # bytes for each thread
    tensor_cores: bool
    wgmma: bool


class _Driver:
    def __init__(self, target: str) -> None:
        self.target, self.utils = target, self
        self.launches: list[Launch] = []

    def get_current_device(self) -> str:
        return self.target  # Triton keeps compiled kernels by device

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        if self.target.startswith("sm_"):
            return GPUTarget("cuda", int(self.target[3:]), 32)
        return GPUTarget("hip", self.target, 64)

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": SHARED_MEMORY[device]}

    def load_binary(self, name: str, binary: bytes, shared: int, device: str) -> tuple[Any, ...]:
        return None, binary, 0, 0, 1024  # the binary stands in for the function's handle

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(x: int, y: int, z: int, stream: int, binary: bytes, *rest: Any) -> None:
            self.launches.append(Launch(metadata, binary, (x, y, z), rest[4:]))

        return launch


# Compiled kernels keep their launcher, so each target keeps its driver.
_DRIVERS = {target: _Driver(target) for target in SHARED_MEMORY}


@contextlib.contextmanager
def standing_in(target: str) -> Iterator[list[Launch]]:
    """Gives the list that launches are recorded in."""
    drivers, driver = triton.runtime.driver, _DRIVERS[target]
    before, driver.launches = drivers._active, []
    drivers.set_active(driver)
    try:
        with mock.patch.object(tiles, "has_tensor_cores", lambda device: target != "sm_75"):
            yield driver.launches
    finally:
        drivers.set_active(before)


def usage(launch: Launch) -> Usage:
    """Read from the machine code."""
    if launch.kernel.target.backend == "hip":
        return _amd_usage(launch)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(launch.binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = _cached_text(launch, "ptx")
    return Usage(_number(r"REG:(\d+)", text), _number(r"STACK:(\d+)", text), "mma." in code, "wgmma" in code)


def has_product(launch: Launch) -> bool:
    return "tt.dot" in _cached_text(launch, "ttir")


def _amd_usage(launch: Launch) -> Usage:
    code = _cached_text(launch, "amdgcn")
    registers, spilled = (_number(rf"\.{name}:\s+(\d+)", code) for name in ("vgpr_count", "vgpr_spill_count"))
    return Usage(registers, 4 * spilled, "v_mfma" in code, False)


def _cached_text(launch: Launch, stage: str) -> str:
    path = triton.runtime.cache.get_cache_manager(launch.kernel.hash).get_file(
        f"{launch.kernel.name}.{stage}"
    )
    with open(path, encoding="utf-8") as file:
        return file.read()


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    assert match is not None, f"the compiler's report has no {pattern}"
    return int(match[1])
