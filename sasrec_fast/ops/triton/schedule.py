"""All that differs from step to step, as a table on the device. A step begins by copying its row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.config import SASRecConfig
from ..definition.counters import step_keys
from ..step import Plan, Share, StepSettings
from .adam import step_scalars
from .calls import token_counts

Fields = dict[str, Tensor]


def plan_fields(
    plan: Plan, shares: list[Share], sequences: int, config: SASRecConfig, settings: StepSettings
) -> Fields:
    """Each field as [steps, n] on the host. Short batches are filled up with empty sequences."""
    steps = len(shares)
    bounds = torch.tensor([(*_ends(each.batch), *_ends(each.own), each.target_count) for each in shares])
    batch_start, batch_end, own_start, own_end, target_counts = bounds.T

    def by_step(column: Tensor, start: Tensor = own_start, end: Tensor = own_end) -> Tensor:
        index = start[:, None] + torch.arange(sequences)
        return column.cpu()[index.clamp(max=len(column) - 1)] * (index < end[:, None])

    targets = (plan.windows.lengths.cpu() - 1).clamp(min=0)
    lengths = targets.clamp(max=config.max_len)
    offsets = _running_sums(by_step(token_counts(lengths, config))).int()
    rates = torch.tensor(list(plan.rates[:steps]), dtype=torch.float64)
    fields = {
        "scalars": step_scalars(settings.adam, target_counts, rates, plan.first_step + torch.arange(steps)),
        "key": step_keys(settings.seed, plan.first_step, steps)[:, None],
        "first_row": (own_start - batch_start).int()[:, None],
        "count": offsets[:, -1:],
        "offsets": offsets,
        "lengths": by_step(lengths).int(),
        "ends": by_step(plan.windows.ends - 1),
    }
    if settings.objective.exclude_seen:
        fields |= {"seen_starts": by_step(plan.seen.starts), "seen_ends": by_step(plan.seen.ends)}
    if settings.objective.sampling == "in-batch":
        fields["pool_starts"] = by_step(plan.windows.starts + 1, batch_start, batch_end)
        fields["pool_offsets"] = _running_sums(by_step(targets, batch_start, batch_end))
    return fields


class Schedule:
    """Room for `steps` rows like those of `fields`. `now` holds the fields of the step under way."""

    def __init__(self, fields: Fields, steps: int, device: torch.device) -> None:
        sizes = [_words(values[:1]).shape[1] for values in fields.values()]
        self.table = torch.zeros(steps, sum(sizes), dtype=torch.int32, device=device)
        self.row = torch.zeros_like(self.table[:1])
        pieces = zip(fields.items(), self.row[0].split(sizes), strict=True)
        self.now = {name: piece.view(values.dtype)[: values.shape[1]] for (name, values), piece in pieces}

    def upload(self, fields: Fields) -> None:
        rows = torch.cat([_words(values) for values in fields.values()], 1)
        self.table[: len(rows)].copy_(rows)


def _ends(part: slice) -> tuple[int, int]:
    return part.start, part.stop


def _running_sums(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(1), (1, 0))


def _words(values: Tensor) -> Tensor:
    """The same bits as int32, filled up so that the next field starts on a 16-byte boundary."""
    words = (
        values.clone(memory_format=torch.contiguous_format).flatten().view(torch.int32).view(len(values), -1)
    )
    return F.pad(words, (0, -words.shape[1] % 4))
