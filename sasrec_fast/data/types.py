"""Event types, such as click or purchase, and the one that a model may aim at."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..errors import InputError, suggestion
from ..spec.columns import TYPE
from .ids import as_read, id_text
from .log import Log

# The column that is true for an event of the target type. Only such events are scored.
AIMED = "aimed"


def type_name(value: object) -> str:
    """A type's one spelling: Purchase is purchase, and a rating of 5.0 is 5."""
    return as_read(id_text(value)).casefold()


def type_code(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))


def type_counts(log: Log) -> dict[str, int]:
    """The commonest first."""
    if TYPE not in log.histories.columns:
        return {}
    counts = dict(
        zip(
            *(part.tolist() for part in np.unique(log.histories.columns[TYPE], return_counts=True)),
            strict=True,
        )
    )
    found = {name: counts[code] for name in log.report.event_types if (code := type_code(name)) in counts}
    return dict(sorted(found.items(), key=lambda pair: -pair[1]))


def of_types(log: Log, wanted: list[str], flag: str) -> np.ndarray:
    """Whether each event has one of these types. A day's log may lack some of them, but not all."""
    if TYPE not in log.histories.columns:
        raise InputError(
            f"{log.report.source} has no column of event types, which {flag} needs. Name one with --event-col"
        )
    chosen = np.isin(log.histories.columns[TYPE], [type_code(type_name(name)) for name in wanted])
    if not chosen.any():
        types = list(type_counts(log))
        raise InputError(
            f"{log.report.source} has no event of the type {' or '.join(map(repr, wanted))}, which {flag} "
            f"asks for.{suggestion(type_name(wanted[0]), types)} Its types are: {', '.join(types)}"
        )
    return chosen


def aimed_at(log: Log, target: str) -> Log:
    histories = log.histories.with_columns(**{AIMED: of_types(log, [target], "--target-event")})
    return replace(log, histories=histories, target_event=type_name(target))


def type_rows(codes: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each type's place among `names`, from 1. Any other is 0. int32"""
    rows = np.zeros(len(codes), np.int32)
    for row, name in enumerate(names, 1):
        rows[codes == type_code(name)] = row
    return rows
