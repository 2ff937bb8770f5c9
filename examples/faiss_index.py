"""Recommends through a FAISS index, from exported vectors. It needs only NumPy and faiss-cpu.

sasrec-fast export MODEL --vectors vectors --data events.csv
python examples/faiss_index.py vectors USER
"""

import json
import sys
from pathlib import Path

import faiss
import numpy as np


def read(folder, kind):
    return json.loads(Path(folder, f"{kind}_ids.json").read_text()), np.load(
        Path(folder, f"{kind}_vectors.npy")
    )


def build_index(vectors, approximate):
    """A score is an inner product, so the index must use that and not its default, the L2 distance."""
    if approximate:
        index = faiss.IndexHNSWFlat(vectors.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
        index.hnsw.efSearch = 128  # higher is slower, and closer to exact
    else:
        index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    return index


def search(index, item_ids, user_vector, k=10, seen=frozenset()):
    """An index knows nothing of histories, so ask it for enough to have k left without the seen items."""
    scores, rows = index.search(user_vector[None], k + len(seen))
    found = [(item_ids[row], float(score)) for row, score in zip(rows[0], scores[0], strict=True) if row >= 0]
    return [(item, score) for item, score in found if item not in seen][:k]


def main(folder, user):
    (item_ids, item_vectors), (user_ids, user_vectors) = read(folder, "item"), read(folder, "user")
    index = build_index(item_vectors, approximate=len(item_ids) > 100_000)
    for item, score in search(index, item_ids, user_vectors[user_ids.index(user)]):
        print(f"{score:8.3f}  {item!r}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
