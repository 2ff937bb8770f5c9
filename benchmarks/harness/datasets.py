"""The two logs that speeds are quoted on: real where present, otherwise generated with the same sizes."""

from dataclasses import dataclass
from pathlib import Path

from sasrec_fast.data import Split, generated_like, leave_one_out, read_split, write_csv
from sasrec_fast.spec.config import SASRecConfig

# Name, file, generated stand-in, and the paper's length and dropout.
_KINDS = {
    "dense": ("MovieLens-1M", "data/ml-1m.txt.gz", "ml-1m", 200, 0.2),
    "sparse": ("Games", "data/games.txt.gz", "games", 50, 0.5),
}
KINDS = tuple(_KINDS)
_TINY_SCALE = 0.006


@dataclass(frozen=True)
class Dataset:
    kind: str
    name: str  # says so if it is generated
    real: bool
    path: Path  # what a command takes as DATA
    split: Split  # leave one out
    config: SASRecConfig  # the paper's for such data

    @property
    def preset(self):
        return f"paper-{self.kind}"


def load(kind, data_folder, scratch, tiny):
    name, file, shape, max_len, dropout = _KINDS[kind]
    real = bool(data_folder) and not tiny and (Path(data_folder) / file).exists()
    if real:
        path = Path(data_folder) / file
        split = read_split(path)
    else:
        name, path = f"generated like {name}", scratch / f"{kind}.csv"
        split = leave_one_out(generated_like(shape, _TINY_SCALE if tiny else 1.0))
        write_csv(split.log, path)
    config = SASRecConfig(len(split.log.items), max_len=max_len, dropout=dropout)
    return Dataset(kind, name, real, path, split, config)
