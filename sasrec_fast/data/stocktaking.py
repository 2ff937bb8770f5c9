"""Items that a log counts and a shop would not recommend: fees, and what no longer sells."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..disk.atomic import replacing_file
from ..errors import InputError
from .cells import csv_cell
from .dates import TICKS
from .histories import BLOCK_EVENTS
from .items import ItemInfo, read_items
from .log import Log

UNSOLD_DAYS = 30
# A short name that ends in such a word: "Next Day Carriage" is a fee, and "Carriage Clock" is not.
_FEE = re.compile(
    r"(\w+ ){0,3}(postage|shipping|delivery|freight|carriage|handling|fee|charge|surcharge|commission"
    r"|discount|coupon|adjustment|refund|tax|vat|gratuity|versand|versandkosten|porto)s?"
    r"( costs?| and packing)?|post|manual|samples|tips?|rounding|adjust( \w+){0,3}"
)


def own_item_info(source: Any, log: Log, encoding: str | None) -> ItemInfo:
    """What a log's other columns say of its items, if it has any."""
    named = not log.report.columns.get("item", "1").removeprefix("column ").isdecimal()
    if named and source != "-" and not Path(os.path.expanduser(source)).is_fifo():
        with suppress(InputError):
            return read_items(source, encoding=encoding)
    return ItemInfo()


def fees(log: Log, titles: Mapping[str, str]) -> list[dict[str, Any]]:
    """The items whose title, or else whose id, names a fee. The commonest come first."""
    titles, events = log.items.keyed(titles), log.histories.item_counts(len(log.items))[1:].tolist()
    found = [
        {"item": item, "title": titles.get(item, ""), "events": count}
        for item, count in zip(log.items, events, strict=True)
        if _FEE.fullmatch(" ".join(re.findall(r"[^\W_]+", titles.get(item, item).lower())))
    ]
    return sorted(found, key=lambda entry: entry["events"], reverse=True)


def unsold(log: Log) -> list[str]:
    """The items with no event in the log's last days. A log without dates has none."""
    if log.times is None or log.report.time_unit is None:
        return []
    since = int(log.times.max()) - UNSOLD_DAYS * 86_400 * TICKS[log.report.time_unit]
    sold = np.zeros(len(log.items) + 1, bool)
    for start in range(0, log.histories.events, BLOCK_EVENTS):
        block = slice(start, start + BLOCK_EVENTS)
        sold[log.histories.items[block][log.times[block] >= since]] = True
    return log.items.texts(np.flatnonzero(~sold[1:]) + 1)


def write_items(path: str | Path, log: Log, info: ItemInfo) -> int:
    """An items file in which fees and unsold items are not available. Gives how many are not."""
    titles, categories = log.items.keyed(info.titles), log.items.keyed(info.categories)
    gone = {entry["item"] for entry in fees(log, titles)} | set(unsold(log))
    gone |= {item for item, available in log.items.keyed(info.available).items() if not available}
    with replacing_file(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write("item,title,category,available\n")
        for item in log.items:
            cells = (
                item,
                titles.get(item, ""),
                "|".join(categories.get(item, ())),
                str(item not in gone).lower(),
            )
            file.write(",".join(map(csv_cell, cells)) + "\n")
    return len(gone)
