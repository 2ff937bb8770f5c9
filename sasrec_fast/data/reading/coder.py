"""Numbers a stream of text ids, in memory that follows the distinct ids and not the rows."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..ids import Ids
from ..storage import Spool, Storage
from .source import Ledger
from .values import flags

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
        texts = self.known
        accented = ~flags(pc.string_is_ascii(texts))
        if accented.any():  # macOS writes an accent as a character of its own
            composed = [unicodedata.normalize("NFC", text) for text in texts.filter(accented).to_pylist()]
            texts = pc.replace_with_mask(texts, pa.array(accented), pa.array(composed, texts.type))
        rounded = texts.filter(pc.match_substring_regex(texts, r"^\d[.,]\d+E\+\d\d$"))
        if len(rounded):
            ledger.note(f"the {self.name} {rounded[0]} looks rounded by a spreadsheet: ids may have merged")
        floats = texts.filter(pc.ends_with(texts, ".0"))
        whole = pc.utf8_slice_codeunits(floats, 0, -2)
        if len(floats) == len(texts) and flags(pc.ascii_is_decimal(whole)).all():
            ledger.note(f"every {self.name} was saved as a float: {floats[0]} is read as {whole[0]}")
            return whole
        if len(floats) and len(twins := whole.filter(pc.is_in(whole, texts))):
            ledger.note(
                f"{self.name} has both {twins[0]} and {twins[0]}.0; ids are text, so they are kept apart"
            )
        return texts
