"""Numbers a stream of text ids, in memory that follows the distinct ids and not the rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..ids import Ids
from ..storage import Spool, Storage
from .source import Ledger
from .values import flags, respelt

_LEAST_PENDING = 1 << 21


class Coder:
    def __init__(self, name: str, storage: Storage) -> None:
        self.name = name
        self.codes: Spool = storage.spool()  # in order of first appearance
        self.known = pa.array([], pa.large_string())
        self.pending: list[pa.Array] = []

    def add(self, texts: pa.Array) -> None:
        self.pending.append(texts.cast(pa.large_string()))
        # Each round hashes the known ids again, so it waits for several times as many new rows.
        if sum(map(len, self.pending)) >= max(_LEAST_PENDING, 4 * len(self.known)):
            self._encode()

    def _encode(self) -> None:
        if not sum(map(len, self.pending)):
            return
        coded = pa.chunked_array([self.known, *self.pending]).dictionary_encode()
        for chunk in coded.slice(len(self.known)).chunks:
            self.codes.append(chunk.indices.to_numpy())
        self.known, self.pending = coded.chunks[-1].dictionary, []

    def finish(self, first: int, ledger: Ledger) -> tuple[Ids, np.ndarray]:
        """The ids, shorter first and then by bytes, and the row of each code."""
        self._encode()
        texts, merged = self._tidied(ledger), None
        if texts is not self.known:
            coded = texts.dictionary_encode()
            texts, merged = coded.dictionary, coded.indices.to_numpy()
        keys = pa.table({"length": pc.binary_length(texts), "text": texts})
        order = pc.sort_indices(keys, [("length", "ascending"), ("text", "ascending")])
        rows = np.empty(len(texts), np.int32)
        rows[order.to_numpy()] = np.arange(first, first + len(texts))
        _, offsets, utf8 = texts.take(order).buffers()
        bounds = np.frombuffer(offsets, np.int64, len(texts) + 1).copy()
        ids = Ids.from_buffers(np.frombuffer(utf8, np.uint8, bounds[-1]).copy(), bounds, first)
        return ids, rows if merged is None else rows[merged]

    def _tidied(self, ledger: Ledger) -> pa.Array:
        known, texts = self.known, respelt(self.known)
        powers = known.filter(pc.match_substring(known, "E+"))
        rounded = powers.filter(pc.match_substring_regex(powers, r"^\d[.,]\d+E\+\d\d$"))
        if len(rounded):
            ledger.note(f"the {self.name} {rounded[0]} looks rounded by a spreadsheet: ids may have merged")
        if (floats := flags(pc.and_(pc.not_equal(known, texts), pc.string_is_ascii(known)))).any():
            example = int(floats.argmax())
            ledger.note(f"{self.name}s were saved as floats: {known[example]} is read as {texts[example]}")
        return texts
