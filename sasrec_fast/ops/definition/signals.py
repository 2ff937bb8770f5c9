"""The definition of what counts say about a history's next item, and of the bonus that a mixer makes of it.

An item's evidence has four numbers for how often the history holds it, one for each of `OWN_DECAYS`. Then,
for each of `RECENT_DECAYS`, it has the four strengths with which it follows the history's newest items.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.packed import Ragged

# An event's weight is multiplied by these for each event that comes after it.
OWN_DECAYS, RECENT_DECAYS = (1.0, 0.995, 0.95, 0.6), (0.3, 0.7, 0.95)
RECENT_EVENTS = 20  # whose followers count
STRENGTHS, TRAITS, CONTEXT, HIDDEN = 4, 6, 2, 16
OWN = len(OWN_DECAYS)
EVIDENCE = OWN + len(RECENT_DECAYS) * STRENGTHS
_TILE_ELEMENTS = 1 << 22


class Tables(NamedTuple):
    """Item `i` is followed by `followers[offsets[i] : offsets[i + 1]]`. The last entry belongs to no item."""

    offsets: Tensor  # int64 [V + 2]
    followers: Tensor  # int32 [E + 1]
    strengths: Tensor  # [E + 1, STRENGTHS]
    traits: Tensor  # [V + 1, TRAITS]: how popular an item is, in several senses
    most: int  # followers of one item


class Mixer(NamedTuple):
    """A bias from an item's traits, and a bonus for an item with evidence. A rule has no hidden units."""

    trend: Tensor  # [TRAITS]
    direct: Tensor  # [EVIDENCE]
    hidden: Tensor  # [EVIDENCE + TRAITS + CONTEXT + 1, H], whose last row is the biases
    out: Tensor  # [H + 1], likewise

    def bonus(self, evidence: Tensor, traits: Tensor, context: Tensor) -> Tensor:
        """[B, K], from evidence [B, K, EVIDENCE], traits [B, K, TRAITS] and context [B, CONTEXT]."""
        of_evidence, of_traits, of_context, biases = self.hidden.split([EVIDENCE, TRAITS, CONTEXT, 1])
        units = (evidence @ of_evidence).add_(traits @ of_traits)
        units = units.add_((context @ of_context + biases)[:, None]).relu_()
        return (evidence @ self.direct + units @ self.out[:-1] + self.out[-1]) * (evidence.sum(-1) > 0)


class Mix(NamedTuple):
    tables: Tables
    mixer: Mixer
    bias: Tensor  # [V + 1]


class Slots(NamedTuple):
    """Each item with evidence has one of a history's S slots. The others hold item 0 and no evidence."""

    items: Tensor  # [B, S]
    evidence: Tensor  # [B, S, EVIDENCE]
    context: Tensor  # [B, CONTEXT]: the logs of the history's events and of its distinct items
    of_item: Tensor  # [B, V + 1]

    def bonuses(self, tables: Tables, mixer: Mixer) -> Tensor:
        return mixer.bonus(self.evidence, tables.traits[self.items], self.context)


def slots_of(histories: Tensor, tables: Tables) -> Slots:
    """For left-padded histories [B, n]. No shape depends on a value, so ONNX can hold this too."""
    histories = F.pad(histories, (RECENT_EVENTS, 0))  # so that slot 0 is always empty
    ages = (histories.shape[1] - 1 - torch.arange(histories.shape[1], device=histories.device))[:, None]
    own = (tables.traits.new_tensor(OWN_DECAYS) ** ages) * (histories != 0)[..., None]
    recent = histories[:, -RECENT_EVENTS:, None]
    entries = tables.offsets[recent] + torch.arange(tables.most, device=histories.device)
    entries = torch.where(entries < tables.offsets[recent + 1], entries, tables.followers.shape[0] - 1)
    weights = tables.traits.new_tensor(RECENT_DECAYS) ** ages[-RECENT_EVENTS:]
    following = (weights[:, None, :, None] * tables.strengths[entries][..., None, :]).flatten(3).flatten(1, 2)
    items = torch.cat([histories, tables.followers[entries].flatten(1).long()], 1)
    terms = torch.cat([F.pad(own, (0, EVIDENCE - OWN)), F.pad(following, (OWN, 0))], 1)

    places = torch.arange(items.shape[1], device=items.device) * (items != 0)
    of_item = items.new_zeros(items.shape[0], tables.traits.shape[0]).scatter_reduce(1, items, places, "amax")
    homes = of_item.gather(1, items)
    sums = torch.zeros_like(terms).scatter_add(1, homes[..., None].expand_as(terms), terms)
    sizes = torch.stack([(histories != 0).sum(1), (sums[..., 0] > 0).sum(1)], 1).to(sums.dtype)
    # Much like a logarithm, and cheaper.
    return Slots(items * (homes == places), (1 + sums).sqrt().sqrt() - 1, (1 + sizes).log(), of_item)


@torch.no_grad()
def evidence(histories: Ragged, tables: Tables, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """[B, K, EVIDENCE] for candidates [B, K], and the context [B, CONTEXT]."""
    found = tables.traits.new_empty(*candidates.shape, EVIDENCE)
    context = tables.traits.new_empty(histories.size, CONTEXT)
    for tile, slots in _tiles(histories, tables):
        homes = slots.of_item.gather(1, candidates[tile].long())
        found[tile], context[tile] = slots.evidence.take_along_dim(homes[..., None], 1), slots.context
    return found, context


@torch.no_grad()
def bonuses(histories: Ragged, tables: Tables, mixer: Mixer) -> tuple[Ragged, Tensor]:
    """Each history's items with evidence, in any order, and their bonuses."""
    parts = [(tables.offsets.new_zeros(1), tables.offsets[:0], tables.traits.new_empty(0))]
    for _, slots in _tiles(histories, tables):
        filled = slots.items != 0
        parts.append((filled.sum(1), slots.items[filled], slots.bonuses(tables, mixer)[filled]))
    lengths, items, values = map(torch.cat, zip(*parts, strict=True))
    return Ragged.from_offsets(items, lengths.cumsum(0)), values


def _tiles(histories: Ragged, tables: Tables) -> Iterator[tuple[slice, Slots]]:
    longest = int(histories.lengths.max()) if histories.size else 0
    size = max(1, _TILE_ELEMENTS // (len(tables.traits) + EVIDENCE * (longest + RECENT_EVENTS * tables.most)))
    for start in range(0, histories.size, size):
        tile = histories.take(slice(start, start + size))
        width = int(tile.lengths.max())
        padded = tile.starts.new_zeros(tile.size, width)
        padded[torch.arange(width, device=padded.device) >= width - tile.lengths[:, None]] = tile.entries()[1]
        yield slice(start, start + size), slots_of(padded, tables)
