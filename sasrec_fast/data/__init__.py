"""Event logs: reading, ids, histories, splits and generated logs. NumPy only; pyarrow is imported to read."""

from .generated import Shape, generate, generated_like, write_csv
from .histories import Histories
from .ids import Ids
from .items import ItemInfo, read_items
from .log import Log, Report
from .options import ReadOptions, SplitOptions
from .read import prepare, read_log, read_split
from .shop import shop_log
from .splits import HeldOut, Split, everything, leave_one_out

__all__ = [
    "HeldOut",
    "Histories",
    "Ids",
    "ItemInfo",
    "Log",
    "ReadOptions",
    "Report",
    "Shape",
    "Split",
    "SplitOptions",
    "everything",
    "generate",
    "generated_like",
    "leave_one_out",
    "prepare",
    "read_items",
    "read_log",
    "read_split",
    "shop_log",
    "write_csv",
]
