"""From the lists of ids that a caller gives to a model's rows."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np

from ..data import Ids
from ..data.ids import id_text
from ..errors import InputError
from .source import UnknownItemsWarning

Items = Iterable[object]


def known_rows(catalogue: Ids, items: Items, what: str, warn: bool) -> tuple[list[int], list[str]]:
    """The rows of the known items, and the unknown ones."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"the {what} must be a list of item ids, not {items!r:.60}")
    items = items.tolist() if hasattr(items, "tolist") else list(items)
    rows = catalogue.rows(items).tolist()
    if 0 not in rows:
        return rows, []
    unknown = list(dict.fromkeys(id_text(item) for item, row in zip(items, rows, strict=True) if not row))
    if warn:
        shown = ", ".join(map(repr, unknown[:5])) + f" and {len(unknown) - 5:,} more" * (len(unknown) > 5)
        warnings.warn(f"unknown items in the {what} were skipped: {shown}", UnknownItemsWarning, stacklevel=3)
    return [row for row in rows if row], unknown


def denied_rows(catalogue: Ids, deny: Items, warn: bool) -> list[int]:
    """Some unknown items are usual here. If all are, the list was probably misread."""
    rows, unknown = known_rows(catalogue, deny, "deny list", warn=False)
    if warn and unknown and not rows:
        message = f"nothing is denied: the model knows no item of the deny list, such as {unknown[0]!r}"
        warnings.warn(message, UnknownItemsWarning, stacklevel=3)
    return rows


def allowed_rows(catalogue: Ids, allow: Items | None, deny: Items | None, warn: bool) -> np.ndarray | None:
    """[items + 1] bool, or None where all are."""
    if allow is None and deny is None:
        return None
    mask = np.full(len(catalogue) + 1, allow is None)
    if allow is not None:
        mask[known_rows(catalogue, allow, "allow list", warn)[0]] = True
    if deny is not None:
        mask[denied_rows(catalogue, deny, warn)] = False
    return mask
