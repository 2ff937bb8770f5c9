"""The paper's Figures 4 and 5: where attention goes, by position and by category."""

from collections import Counter

import numpy as np

from ..data import read_items
from ..errors import InputError, check_choice
from ..model.network import SASRec
from .attending import Affinity, Recency, each_map, uniform
from .lab import NO_POSITIONS, Lab
from .result import Figure, Heatmap, Result, Table
from .runs import Run

_CORNER = 15
_HISTORIES = 10_000
_CATEGORIES, _MOST_CATEGORIES = 4, 12
_ITEMS_A_SET = 15  # of each category
_LISTED_PAIRS, _LEAST_MEETINGS = 15, 10
_UNIFORM = "uniform attention"


def run(lab: Lab) -> Result:
    base = lab.base
    if not base.blocks or base.positions == "none":
        raise InputError("the attention study needs a model with at least one block, and with positions")
    categories = Categories(lab) if lab.options.items else None
    runs = lab.train([lab.variant("with positions"), lab.variant("no positions", **NO_POSITIONS)])
    histories = lab.split.test.sample(_HISTORIES).inputs
    lengths = np.minimum(histories.lengths[histories.lengths > 0], base.max_len)
    size = int(min(_CORNER, lengths.max()))

    lab.tell(f"reading attention on {len(lengths):,} histories")
    found: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for trained in (trained for trained in runs if trained.done):
        recency = Recency(base.blocks, size)
        for items, weights in each_map(_network(lab, trained), histories):
            recency.add(weights)
            if categories and trained is runs[0]:
                categories.add(items, weights)
        for block, pair in enumerate(zip(recency.corner(), recency.reach(), strict=True), 1):
            found[f"block {block}, {trained.job.name}"] = pair
    even = Recency(1, size)
    for length in lengths:
        even.add(uniform(length))
    found[_UNIFORM] = even.corner()[0], even.reach()[0]

    steps = {name: float(reach[0]) for name, (_, reach) in found.items()}
    rows = [
        [name, steps[name], steps[name] / steps[_UNIFORM] if steps[_UNIFORM] else None, *reach[1:].tolist()]
        for name, (_, reach) in found.items()
    ]
    columns = {
        "attention": "text",
        "steps back": "amount",
        "of uniform's": "share",
        "items for half": "amount",
    }
    reach_table = Table(
        "reach",
        "How far back the newest position looks",
        columns | {"on the newest": "share", "on the newest 5": "share"},
        rows,
        "Steps back is the mean distance, weighted by attention. Items for half is how many of the newest "
        "items hold half of the attention.",
    )
    parts = [reach_table, *_corners({name: corner for name, (corner, _) in found.items()}, base.blocks)]
    findings = []
    if runs[0].done:
        looks = " and ".join(
            f"{steps[f'block {b}, with positions']:.1f} in block {b}" for b in range(1, base.blocks + 1)
        )
        findings.append(
            f"The model sees {lengths.mean():.1f} items of a history on average. The mean number of steps "
            f"that it looks back is {looks}; uniform attention would give {steps[_UNIFORM]:.1f}."
        )
    if categories and runs[0].done:
        parts += categories.parts()
        findings += categories.findings()
    method = [
        f"Weights are those of the kept epoch, without dropout, on the test inputs of {len(lengths):,} "
        "cases, and are averaged over heads. Each cell of a map is a mean over the histories long enough to "
        "have it.",
        "Uniform attention gives a position's own item and each earlier one the same weight, on the same "
        "histories.",
        "Attention is not importance: the residual connection carries the newest item past it.",
        "Categories use the model with positions, averaged over blocks. An item counts for a category only "
        "if it has no other of those chosen. Attention to a position's own item is left out."
        if categories
        else "With --items FILE, the study also shows attention between categories.",
    ]
    return Result("Attention: what the model looks at", findings, parts, method)


def _network(lab: Lab, trained: Run) -> SASRec:
    network = SASRec(trained.job.settings.config(len(lab.split.log.items)), "torch")
    network.load_state_dict(trained.weights)
    return network.eval()


def _corners(corners: dict[str, np.ndarray], blocks: int) -> list[Table | Figure]:
    size = len(corners[_UNIFORM])
    labels = [str(back) for back in range(size - 1, -1, -1)]
    learned = {name: corner for name, corner in corners.items() if name != _UNIFORM} or corners
    top = _top(np.array(list(learned.values())))
    axes = "attended item, steps from the end", "attending item, steps from the end"
    panels = [Heatmap(name, *axes, corner, labels, "mean weight", top) for name, corner in learned.items()]
    rows = [
        (name, size - 1 - int(query), size - 1 - int(key), float(corner[query, key]))
        for name, corner in corners.items()
        for query, key in np.argwhere(np.isfinite(corner))
    ]
    columns = {"attention": "text", "attending": "count", "attended": "count", "mean weight": "metric"}
    caption = "The newest item is 0. All maps share one scale."
    return [
        Figure(
            "positions",
            f"Mean attention over the last {size} positions",
            panels,
            caption,
            columns=min(3, max(2, blocks)),
        ),
        Table("positions", "", columns, rows, shown=False),
    ]


class Categories:
    """Attention between a few categories, and between two disjoint sets of their most popular items."""

    def __init__(self, lab: Lab) -> None:
        info = read_items(lab.options.items, encoding=lab.options.encoding)
        ids = lab.split.log.items.tolist()
        having = [info.categories.get(item, ()) for item in ids]
        counts = Counter(name for names in having for name in names)
        if len(counts) < 2:
            raise InputError(
                f"{lab.options.items} gives this log's items fewer than 2 categories. It needs the log's "
                "item ids, and a column such as genres or category"
            )
        for name in lab.options.categories:
            check_choice("category", name, counts)
        self.names = list(dict.fromkeys(lab.options.categories)) or [
            n for n, _ in counts.most_common(_CATEGORIES)
        ]
        if not 2 <= len(self.names) <= _MOST_CATEGORIES:
            raise InputError(f"name 2 to {_MOST_CATEGORIES} categories, each with its own --category")
        matches = [[i for i, name in enumerate(self.names) if name in names] for names in having]
        category_of = np.array([-1, *(match[0] if len(match) == 1 else -1 for match in matches)])
        self.by_category = Affinity(category_of, len(self.names), lab.base.max_len)

        by_popularity = np.argsort(-lab.split.train.item_counts(len(ids)), kind="stable")
        self.side = len(self.names) * _ITEMS_A_SET
        slot_of, self.titles = np.full(len(category_of), -1), {}
        for category in range(len(self.names)):
            for rank, row in enumerate(
                by_popularity[category_of[by_popularity] == category][: 2 * _ITEMS_A_SET]
            ):
                slot_of[row] = slot = rank % 2 * self.side + category * _ITEMS_A_SET + rank // 2
                self.titles[slot] = info.titles.get(ids[row - 1], ids[row - 1])
        self.by_item = Affinity(slot_of, 2 * self.side)

    def add(self, items: np.ndarray, weights: np.ndarray) -> None:
        self.by_category.add(items, weights)
        self.by_item.add(items, weights)

    def findings(self) -> list[str]:
        same, pairs = np.eye(len(self.names), dtype=bool), self.by_category.pairs()
        if not (pairs[same].any() and pairs[~same].any()):
            return []

        def ratio(values: np.ndarray) -> float:
            within, across = (
                np.average(np.nan_to_num(values[part]), weights=pairs[part]) for part in (same, ~same)
            )
            return float(within / max(across, 1e-30))

        return [
            f"An item of the same category gets {ratio(self.by_category.over_uniform()):.2f} times the "
            f"attention that one of another gets, or {ratio(self.by_category.over_recency()):.2f} times once "
            "distance is allowed for."
        ]

    def parts(self) -> list[Table | Figure]:
        lifts, adjusted = self.by_category.over_uniform(), self.by_category.over_recency()
        items = self.by_item.over_uniform()[: self.side, self.side :]
        panels = [
            Heatmap(
                title, "attended", "attending", values, self.names, "times uniform attention", _top(values)
            )
            for title, values in (
                ("Popular items, two disjoint sets", items),
                ("All items, by category", lifts),
            )
        ]
        named = [f"#{number} {name}" for number, name in enumerate(self.names, 1)]
        pairs = self.by_category.pairs()
        rows = [
            (named[a], named[b], float(lifts[a, b]), float(np.nan_to_num(adjusted[a, b])), int(pairs[a, b]))
            for a, b in np.argwhere(pairs > 0)
        ]
        ends = {"attending": "text", "attended": "text", "times uniform": "ratio"}
        by_item, meetings = self.by_item.over_uniform(), self.by_item.pairs()
        strongest = sorted(
            map(tuple, np.argwhere(meetings >= _LEAST_MEETINGS)), key=lambda pair: -by_item[pair]
        )
        listed = [
            (self.titles[a], self.titles[b], float(by_item[a, b]), int(meetings[a, b]))
            for a, b in strongest[:_LISTED_PAIRS]
        ]
        return [
            Figure("categories", "Attention between categories", panels, "A pair that never meets is blank."),
            Table(
                "categories",
                "Attention by category",
                ends | {"times any item as far back": "ratio", "pairs": "count"},
                rows,
            ),
            Table(
                "item-pairs",
                "The strongest pairs of popular items",
                ends | {"pairs": "count"},
                listed,
                names_items=True,
            ),
        ]


def _top(values: np.ndarray) -> float:
    return float(np.nanquantile(values, 0.98)) if np.isfinite(values).any() else 1.0
