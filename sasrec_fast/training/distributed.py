"""The processes that `torchrun` starts, as one team: gloo between CPUs, NCCL between GPUs."""

import json
import math
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import InputError, SASRecError
from ..model.learner import Processes
from ..ops.definition.adam import Gradients
from .distributed_local import NoSharedMemoryError, SharedMemory
from .distributed_meeting import start_group
from .hardware import check_device, named_device

TIMEOUT_SETTING = "SASREC_FAST_PEER_TIMEOUT"
_TIMEOUT_SECONDS = 600


class PeerError(SASRecError):
    """Another process of the run died, or did not answer in time."""


@contextmanager
def processes(device: str = "auto") -> Iterator["ProcessTeam | None"]:
    """The team that torchrun's environment describes, or None for a process alone.

    Inside, plain `cuda` is the GPU that has this process's number on its machine. `auto` is the CPU, as the
    processes would have to agree before they can talk.
    """
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
        yield None
        return
    device = "cpu" if named_device(device) == "auto" else named_device(device)
    own = check_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device)
    if own.type == "cuda":
        torch.cuda.set_device(own)
    timeout = _timeout()
    with ExitStack() as cleanup:
        with _reaching_peers("did not all arrive"):
            if not dist.is_initialized():  # a caller's own group is used, and outlives the run
                start_group("nccl" if own.type == "cuda" else "gloo", timeout)
                cleanup.callback(dist.destroy_process_group)
            team = ProcessTeam(Collectives(), own)
            if own.type == "cpu" and sys.platform == "linux" and processes_sharing(team, "cpu") == team.size:
                with suppress(NoSharedMemoryError):
                    shared = SharedMemory(team.rank, team.size, team.from_first, timeout.total_seconds())
                    team = ProcessTeam(cleanup.enter_context(closing(shared)), own)
        yield team


def check_agreement(team: Processes, facts: dict[str, object]) -> None:
    """Ranks that start from different places would train on, and never notice."""
    digests = [zlib.crc32(json.dumps(fact, sort_keys=True).encode()) for fact in facts.values()]
    everyones = team.join(np.array(digests, np.int64)).reshape(team.size, len(facts))
    for what, column in zip(facts, everyones.T, strict=True):
        if (others := np.flatnonzero(column != column[0])).size:
            raise InputError(
                f"ranks 0 and {others[0]} differ in their {what}. Give every machine the same command and "
                "DATA, and for --resume the same files at --out: a shared folder, or a copy of rank 0's"
            )


def processes_sharing(team: Processes | None, device: str) -> int:
    """How many processes draw on the memory of this one's device."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if team is not None and device == "cpu" else 1


class Collectives:
    """How ranks exchange tensors in general: through torch.distributed."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def gather(self, message: Tensor) -> Tensor:
        """[size, n] from every rank's [n]."""
        messages = message.new_empty(self.size, message.shape[0])
        dist.all_gather(list(messages), message)
        return messages

    def term(self, count: int, like: Tensor) -> Tensor:
        """Room for this rank's term of the next `total`."""
        self._term = like.new_empty(count)
        return self._term

    def total(self) -> Tensor:
        dist.all_reduce(self._term)
        return self._term


class ProcessTeam:
    def __init__(self, exchange: Collectives | SharedMemory, device: torch.device) -> None:
        self.exchange, self.rank, self.size, self.device = exchange, exchange.rank, exchange.size, device
        self._row_room = 0

    def add_up(self, gradients: Gradients) -> Gradients:
        """Ranks tell each other which table rows they touched, then sum those rows and nothing else."""
        loss, dense, own_rows, values = gradients
        touched, most = self._gather(own_rows, self._row_room)
        self._row_room = most + most // 4
        rows = _distinct(touched)
        shape = (rows.shape[0], values.shape[1])
        sizes = [math.prod(shape), dense.shape[0], 1]
        own_values, own_dense, own_loss = self.exchange.term(sum(sizes), dense).split(sizes)
        if own_rows.shape == rows.shape:
            own_values.view(shape).copy_(values)
        else:
            own_values.view(shape).zero_().index_copy_(0, torch.searchsorted(rows, own_rows), values)
        own_dense.copy_(dense)
        own_loss.fill_(loss)
        with _reaching_peers():
            all_values, all_dense, all_loss = self.exchange.total().split(sizes)
            return Gradients(float(all_loss), all_dense, rows, all_values.view(shape))

    def from_first(self, data: bytes) -> bytes:
        """Rank 0's bytes."""
        return self.join(np.frombuffer(data if self.rank == 0 else b"", np.uint8)).tobytes()

    def join(self, part: np.ndarray) -> np.ndarray:
        raw = torch.from_numpy(np.ascontiguousarray(part).view(np.uint8).copy())
        return self._gather(raw.to(self.device), room=64)[0].cpu().numpy().view(part.dtype)

    def _gather(self, part: Tensor, room: int) -> tuple[Tensor, int]:
        """All ranks' parts end to end, and the longest's length. One exchange if each fits in `room`."""
        head = torch.tensor([part.shape[0]], device=part.device).view(part.dtype)
        room += -room % head.shape[0]  # so that every rank's length can be read in place
        message = torch.cat([head, part[:room], part.new_zeros(max(0, room - part.shape[0]))])
        with _reaching_peers():
            heads, bodies = self.exchange.gather(message).split([head.shape[0], room], 1)
            lengths = heads.view(torch.int64)[:, 0].tolist()
        if max(lengths) > room:
            return self._gather(part, max(lengths))
        return torch.cat([body[:length] for body, length in zip(bodies, lengths, strict=True)]), max(lengths)


def _distinct(rows: Tensor) -> Tensor:
    if rows.is_cpu:  # numpy's sort is vectorised, and torch's is not
        return torch.from_numpy(np.sort(rows.numpy())).unique_consecutive()
    return rows.unique()


def _timeout() -> timedelta:
    text = os.environ.get(TIMEOUT_SETTING, str(_TIMEOUT_SECONDS))
    if not text.isdecimal() or not 0 < int(text) < 10**9:
        raise InputError(f"{TIMEOUT_SETTING} must be a whole number of seconds above 0, not {text!r}")
    return timedelta(seconds=int(text))


@contextmanager
def _reaching_peers(fate: str = "lost one of their number") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        raise PeerError(
            f"the run's processes {fate}: {str(error).strip().partition(chr(10))[0]}\n"
            "  Start again with --resume, on any number of processes. "
            f"If a peer is only slow, raise {TIMEOUT_SETTING} (seconds; the default is {_TIMEOUT_SECONDS})"
        ) from error
