"""Which rows are events: those with a user and an item, that are no return and are rated well enough."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..ids import GUEST
from ..options import ReadOptions
from .source import Chunk, Ledger, Roles
from .time_roles import TIMES
from .values import MARKS, MISSING, as_numbers, as_text, flags, is_missing, is_negative, respelt

LONGEST_ID = 4096
IDS = ("user", "item")


class Sieve:
    def __init__(self, roles: Roles, options: ReadOptions, ledger: Ledger) -> None:
        self.ledger, self.least_rating = ledger, options.min_rating
        self.names = {role: column.name for role, column in roles.items()}
        # A user called NA would gather strangers' events. An item may be called so, unless all are numbers.
        items = roles["item"].present
        numbered = items and all(re.fullmatch(r"-?\d+([.,]0+)?", item) for item in items)
        self.missing = {
            "user": MISSING,
            "item": MISSING if numbered or options.literal_ids is False else MARKS,
        }
        if options.literal_ids:
            self.missing = dict.fromkeys(IDS, frozenset([""]))
        self.missing_words: set[str] = set()  # those that were met

    def events(self, chunk: Chunk) -> Chunk:
        """The rows that count, with all columns but the times as text."""
        texts = [role for role in chunk.columns if role not in TIMES]
        chunk = chunk.with_columns({role: as_text(chunk.columns[role], self.names[role]) for role in texts})
        chunk = self._with_ids(self._with_guests(chunk) if "guest" in texts else chunk)
        if "quantity" in texts:
            returns = is_negative(chunk.columns["quantity"])
            chunk = self.ledger.without(chunk, returns, "a return, with a negative quantity")
        return chunk if self.least_rating is None else self._well_rated(chunk, self.least_rating)

    def _lacking(self, chunk: Chunk, role: str) -> np.ndarray:
        lacking = is_missing(chunk.columns[role], self.missing[role])
        if lacking.any():
            self.missing_words.update(filter(None, chunk.columns[role].filter(lacking).unique().to_pylist()))
        return lacking

    def _with_guests(self, chunk: Chunk) -> Chunk:
        """A guest's order or session stands in for a missing user."""
        users, visits = chunk.columns["user"], chunk.columns["guest"]
        guests = self._lacking(chunk, "user") & ~is_missing(visits)
        names = pc.binary_join_element_wise(GUEST, respelt(visits.filter(guests)), "")
        return chunk.with_columns({"user": pc.replace_with_mask(users, pa.array(guests), names)})

    def _with_ids(self, chunk: Chunk) -> Chunk:
        no_user, no_item = self._lacking(chunk, "user"), self._lacking(chunk, "item")
        blank = no_user & no_item
        for column in chunk.columns.values() if blank.any() else ():
            is_text = pa.types.is_string(column.type)
            blank &= flags(pc.equal(as_text(column, ""), "") if is_text else column.is_null(nan_is_null=True))
        chunk = self.ledger.without(chunk.without(blank), no_user[~blank], "no user")
        chunk = self.ledger.without(chunk, no_item[~no_user], "no item")
        if not self.names["user"].isdigit():  # as it is with no header
            again = pc.and_(*(pc.equal(chunk.columns[role], self.names[role]) for role in IDS))
            chunk = self.ledger.without(chunk, flags(again), "the header again")
        long = np.logical_or(*(pc.binary_length(chunk.columns[role]).to_numpy() > LONGEST_ID for role in IDS))
        if long.any():
            problem = f"an id is longer than the limit, {LONGEST_ID} bytes"
            self.ledger.broken(chunk.where(int(long.argmax())), problem, int(long.sum()))
        return chunk.without(long)

    def _well_rated(self, chunk: Chunk, least: float) -> Chunk:
        chunk = self.ledger.without(chunk, is_missing(chunk.columns["rating"]), "no rating")
        ratings = as_numbers(chunk.columns["rating"])
        if (bad := np.isnan(ratings)).any():
            problem = (
                f"the rating {chunk.columns['rating'][int(bad.argmax())].as_py()[:80]!r} is not a number"
            )
            self.ledger.broken(chunk.where(int(bad.argmax())), problem, int(bad.sum()))
        return self.ledger.without(chunk.without(bad), ratings[~bad] < least, f"rated below {least:g}")
