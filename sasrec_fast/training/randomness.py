"""torch's generators, seeded for a run and left as they were after it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CPU = torch.device("cpu")


@contextmanager
def own_randomness(device: torch.device = _CPU) -> Iterator[None]:
    """Leaves the caller's generators for the CPU and for `device` as they were."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        yield


def seed_generators(seed: int, device: torch.device = _CPU) -> None:
    """The CPU's and that of `device`. torch.manual_seed would also reset those of all the caller's GPUs."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device.type).set_rng_state(state, device)
