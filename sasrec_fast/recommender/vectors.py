"""Item and user vectors as .npy files, for a vector index that searches by inner product."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from torch import Tensor

from ..data import Log
from ..data.histories import blocks_of
from ..disk.atomic import replacing_file, write_json
from ..errors import InputError
from ..signals.rules import RULES
from .search import Search


def export_vectors(search: Search, folder: Path, log: Log | None, user_rows: np.ndarray | None) -> None:
    """Row i of a matrix belongs to entry i of its ids. No file is replaced until all are written."""
    if (name := search.learner.settings.model) in RULES:
        raise InputError(f"the {name} rule has no network, so it has no vectors")
    width = search.table.shape[1]
    with ExitStack() as stack:

        def draft(name: str) -> Path:
            return stack.enter_context(replacing_file(folder / name))

        write_json(draft("item_ids.json"), search.model.items.tolist())
        _write_matrix(draft("item_vectors.npy"), (len(search.model.items), width), [search.table[1:]])
        if log is not None and user_rows is not None:
            blocks = (slice(*block) for block in blocks_of(log.histories.offsets))
            vectors = (search.learner.user_vectors(log.histories.select(at), user_rows[at]) for at in blocks)
            write_json(draft("user_ids.json"), log.users.tolist())
            _write_matrix(draft("user_vectors.npy"), (len(log.users), width), vectors)


def _write_matrix(path: Path, shape: tuple[int, int], blocks: Iterable[Tensor]) -> None:
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for block in blocks:
            file.write(np.ascontiguousarray(block.cpu().numpy(), "<f4").data)
