"""The data that a call was given, read with its own options and with those that a model remembers."""

import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from ..data import Ids, Log, ReadOptions, Split, SplitOptions
from ..data.gaps import with_gaps
from ..data.read import LATER_FILTERS, read_parts
from ..errors import InputError, check_choice
from ..spec.columns import GAP
from .model import Model

logger = logging.getLogger("sasrec_fast")

_READING, _SPLITTING = ([field.name for field in fields(kind)] for kind in (ReadOptions, SplitOptions))
_MINIMUM_COUNTS = ("min_user_events", "min_item_events", "min_count_mode")
_COLUMNS, _IDS = [name for name in _READING if name.endswith("_col")], ("user_col", "item_col")
_SCORING = ("targets", "target_event")
OWN_FILES = ("validation_data", "test_data")


class UnknownItemsWarning(UserWarning):
    """Items that the model does not know were skipped."""


@dataclass(frozen=True, eq=False)
class Source:
    data: Any
    reading: dict[str, Any]
    splitting: dict[str, Any]
    remembered: Mapping[str, Any]  # reading options that give way to `reading`, and to a file that differs

    @classmethod
    def of(cls, data: Any, options: Mapping[str, Any], splits: bool = True) -> "Source":
        for name in options:
            check_choice("option", name, [*_READING, *_SPLITTING * splits])
        if isinstance(data, Split) and options:
            raise InputError(
                f"this data has been read and split already, so {', '.join(options)} comes too late"
            )
        given = {name: value for name, value in options.items() if value is not None}
        return cls(data, _only(given, _READING), _only(given, _SPLITTING), {})

    def as_read_for(self, model: Model, minimum_counts: bool = False) -> "Source":
        """Minimum counts suit the whole log alone: they would empty a file of one day's events."""
        names = [name for name in _READING if minimum_counts or name not in _MINIMUM_COUNTS]
        aim = _only(model.data_options, ["target_event"])
        return replace(self, remembered=_only(model.data_options, names), splitting=aim | self.splitting)

    def as_split_for(self, model: Model) -> "Source":
        """`_SCORING` alone changes which events are scored, and any other option the whole split."""
        remembered = _only(model.data_options, _SCORING if self.splitting.keys() - _SCORING else _SPLITTING)
        return replace(self, splitting=remembered | self.splitting)

    def to_remember(self) -> dict[str, Any]:
        """Without the names of files, which mean nothing where the model goes."""
        kept = _SCORING if self.splitting.keys() & OWN_FILES else _SPLITTING
        options = {**self.remembered, **self.reading, **_only(self.splitting, kept)}
        plain = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()
        }
        return {
            name: value if isinstance(value, int | float | list | tuple) else str(value)
            for name, value in plain.items()
        } | {name: list(value) for name, value in plain.items() if isinstance(value, tuple)}  # as when loaded

    def filters_like(self, model: Model) -> bool:
        names = [*LATER_FILTERS, "min_rating", *_MINIMUM_COUNTS]
        return _only(self.to_remember(), names) == _only(model.data_options, names)

    @property
    def date_order(self) -> str:
        return {**self.remembered, **self.reading}.get("date_order", ReadOptions.date_order)

    def split_options(self, visits: bool) -> SplitOptions:
        options = SplitOptions(**self.splitting)
        return options.for_visits() if visits else options

    def parts(self, splitting: SplitOptions) -> tuple[Log, list[np.ndarray]]:
        """As `read_parts`. The layout that a model remembers is dropped if this log has another."""
        filters = _only(self.remembered, [*LATER_FILTERS, "min_rating"])
        # The columns go last: without them, another column with a usual name would be read in silence.
        columns = [filters | _only(self.remembered, ["encoding", *names]) for names in (_COLUMNS, _IDS)]
        attempts = [dict(self.remembered), *columns, filters, _only(filters, LATER_FILTERS), {}]
        if "encoding" in self.remembered:  # any bytes are valid in most encodings, so UTF-8 has the first try
            attempts.insert(0, _only(self.remembered, self.remembered.keys() - {"encoding"}))
        errors = []
        for index, remembered in enumerate(attempts):
            if remembered not in attempts[:index]:
                try:
                    log, cuts = read_parts(self.data, ReadOptions(**remembered | self.reading), splitting)
                except InputError as error:
                    errors.append(error)
                    continue
                for line in log.report.lines():
                    logger.info(line)
                return log, cuts
        raise errors[attempts.index(dict(self.remembered))]

    def log_for(self, model: Model) -> Log:
        """In the model's rows."""
        return with_inputs_of(
            model, in_rows_of(self.as_read_for(model).parts(SplitOptions())[0], model.items)
        )


def histories_in(model: Model, data: Any, options: dict[str, Any]) -> Log:
    """In the model's rows, without guests, and without the events whose items it lacks."""
    log = Source.of(data, options, splits=False).log_for(model).without_guests()
    has_gaps = GAP in log.histories.columns
    times = log.times[log.histories.items != 0] if has_gaps and log.times is not None else None
    return replace(log, histories=log.histories.known(), times=times)


def with_inputs_of(model: Model, log: Log) -> Log:
    return with_gaps(log) if model.learner.settings.times else log


def in_rows_of(log: Log, items: Ids) -> Log:
    log = log.in_catalogue(items)
    if log.unknown_events == log.histories.events:
        raise InputError(
            f"the model knows none of the log's items; its own look like {items.texts([1])[0]!r}. "
            "Is this the right log, and the right column (--item-col)?"
        )
    if log.unknown_events:
        message = f"{log.unknown_events:,} events are of {log.unknown_items:,} items new to the model"
        warnings.warn(message, UnknownItemsWarning, stacklevel=4)
    return log


def check_numbering(split: Split, *catalogues: Ids) -> None:
    if split.log.items not in catalogues:
        raise InputError(
            "this split numbers items otherwise than the model: read it with catalogue=model.items"
        )


def without_learnt(split: Split, learnt: np.ndarray) -> Split:
    """For a split that the caller made."""
    validation, test = (
        cases.select(cases.places >= learnt[cases.users]) for cases in (split.validation, split.test)
    )
    return replace(
        split,
        validation=validation,
        test=test,
        every_validation=None if learnt.any() else split.every_validation,
    )


def _only(options: Mapping[str, Any], names: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names}
