"""Other projects' trained models as ours."""

import os
import unicodedata
from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch
from torch import Tensor

from ..data.ids import PADDING, Ids, id_text
from ..errors import InputError, check_choice
from ..model.network import SASRec
from ..recommender import Recommender
from ..spec.config import SASRecConfig
from .files import plain_tensors, read_ids, read_state
from .sources import SOURCES, Source

# Settings of the sources that leave no trace in their tensors.
OPTIONS = ("max_len", "dropout", "activation", "eps", "scale_embedding", "scores")
_PADDING_NAMES = ("PAD", "[PAD]")


def import_checkpoint(
    checkpoint: str | os.PathLike[str] | Mapping[str, Any],
    source: str,
    heads: int,
    *,
    ids: str | os.PathLike[str] | Iterable[object] | None = None,
    encoding: str | None = None,
    backend: str = "auto",
    **options: Any,
) -> Recommender:
    """A `Recommender` that scores as `source` did, from a state_dict or a file that holds one.

    `ids` lists the items in the order of their rows, or names a file that does, in `encoding`. Without it, an
    item's id is its row number. `options` are those of `OPTIONS` that were not at the source's defaults.
    """
    check_choice("source", source, SOURCES)
    for option in options:
        check_choice("option", option, OPTIONS)
    if isinstance(checkpoint, Mapping):
        name, saved = "the state_dict", checkpoint
    elif isinstance(checkpoint, str | os.PathLike):
        name, saved = os.fspath(checkpoint), read_state(checkpoint, SOURCES[source].unwrap)
    else:
        raise InputError(f"give a file or a state_dict, not a {type(checkpoint).__name__}")
    theirs = plain_tensors(saved, name)
    _check_project(theirs, source, name)
    ours = _renamed(theirs, SOURCES[source], name)
    config = _config(ours, source, heads, options, name)
    _check_shapes(ours, config, name)
    catalogue = _catalogue(ids, encoding, config.items, name)
    with torch.random.fork_rng(devices=[]):
        network = SASRec(config, backend)
    network.load_state_dict(ours)
    return Recommender.from_network(network.eval(), catalogue)


def _check_project(theirs: dict[str, Tensor], source: str, name: str) -> None:
    fitting = [other for other, row in SOURCES.items() if row.keys["items.weight"][0] in theirs]
    if not fitting:
        found = f"its tensors are {_some(theirs)}" if theirs else "it has no tensors"
        raise InputError(f"{name} is not a SASRec from any known source: {found}")
    if source not in fitting:
        raise InputError(f"{name} is not from {source}: its tensors are named as in {' or '.join(fitting)}")


def _renamed(theirs: dict[str, Tensor], source: Source, name: str) -> dict[str, Tensor]:
    blocks = 0
    while any(key.format(blocks) in theirs for keys in source.keys.values() for key in keys if "{}" in key):
        blocks += 1
    wanted = {
        own.format(block): [key.format(block) for key in keys]
        for own, keys in source.keys.items()
        for block in range(blocks if "{}" in own else 1)
    }
    known = [key for keys in wanted.values() for key in keys]
    missing, extra = [key for key in known if key not in theirs], [key for key in theirs if key not in known]
    if missing or extra:
        problems = [f"{verb} {_some(keys)}" for verb, keys in (("lacks", missing), ("adds", extra)) if keys]
        raise InputError(f"{name} is another model than this source's SASRec: it {' and '.join(problems)}")

    ours = {}
    for own, keys in wanted.items():
        parts = []
        for key in keys:
            tensor = theirs[key]
            if not tensor.is_floating_point() or not tensor.float().isfinite().all():
                raise InputError(f"{key} in {name} holds values that are not finite floating-point numbers")
            is_kernel = source.transposed and key.endswith("/kernel") and tensor.ndim > 1
            if tensor.ndim == 3:  # a convolution of width 1
                tensor = tensor.squeeze(0 if is_kernel else 2)
            parts.append(tensor.mT if is_kernel else tensor)
        if len({part.shape for part in parts}) > 1 or not parts[0].ndim:
            raise InputError(
                f"{_some(keys)} in {name}: no SASRec has {[tuple(p.shape) for p in parts]} there"
            )
        ours[own] = torch.cat(parts).float()
    return ours


def _config(
    ours: dict[str, Tensor], source: str, heads: int, options: dict[str, Any], name: str
) -> SASRecConfig:
    items, positions = ours["items.weight"], ours["positions.weight"]
    if items.ndim != 2 or len(items) < 2 or not len(positions):
        raise InputError(
            f"the tables in {name} have shapes {tuple(items.shape)} and {tuple(positions.shape)}"
        )
    dim = items.shape[1]
    if isinstance(heads, int) and heads > 0 and dim % heads:
        possible = ", ".join(str(count) for count in range(1, min(dim, 64) + 1) if dim % count == 0)
        raise InputError(f"{name} is {dim} wide, so it cannot have {heads} heads; it could have {possible}")

    form = SOURCES[source].form
    max_len = len(positions) - (form.get("padding") == "constant")
    if options.get("max_len", max_len) != max_len:
        raise InputError(
            f"{name} has {len(positions)} positions, which in {source} is a max_len of {max_len}, "
            f"not {options['max_len']}: check the source"
        )
    if source.startswith("pmixer") and "max_len" not in options:
        _check_generation(items, positions, source, max_len, name)
    blocks = sum(key.endswith("qkv.weight") for key in ours)
    hidden = len(ours["blocks.0.up.weight"]) if blocks else dim
    sizes = {"max_len": max_len, "ffn_dim": None if hidden == dim else hidden}
    return SASRecConfig(len(items) - 1, dim, heads, blocks, **{**form, **sizes, **options})


def _check_generation(items: Tensor, positions: Tensor, source: str, max_len: int, name: str) -> None:
    """From 2024 row 0 of both tables is padding, and scripts zero both or neither. In 2020 it is learned."""
    if source == "pmixer-2020" and not positions[0].any():
        finding = "is zero, as in pmixer-2024 and later"
    elif source != "pmixer-2020" and positions[0].any() and not items[0].any():
        finding = "was trained, as in pmixer-2020"
    else:
        return
    raise InputError(
        f"{name} does not look like {source}: row 0 of its position table {finding}. "
        f"If the source is right and the model's maxlen was {max_len}, confirm it with --max-len {max_len}"
    )


def _check_shapes(ours: dict[str, Tensor], config: SASRecConfig, name: str) -> None:
    with torch.device("meta"):
        expected = SASRec(config).state_dict()
    for key, tensor in ours.items():
        if tensor.shape != expected[key].shape:
            raise InputError(
                f"the tensors in {name} do not fit together: {key} has shape {tuple(tensor.shape)}, "
                f"but a width of {config.dim} needs {tuple(expected[key].shape)}"
            )


def _catalogue(ids: Any, encoding: str | None, items: int, name: str) -> Ids:
    if ids is None:
        return Ids.numbered(items)
    listed = read_ids(ids, encoding) if isinstance(ids, str | os.PathLike) else _in_row_order(ids)
    if len(listed) == items + 1 and listed[0] in _PADDING_NAMES:
        listed = listed[1:]
    if len(listed) != items:
        raise InputError(
            f"the id list is of another catalogue: it has {len(listed):,} ids, but {name} has {items:,} "
            "items (rows after the padding row)"
        )
    # As a log's ids are read, or they would never match one.
    texts = [unicodedata.normalize("NFC", id_text(item).strip(PADDING)) for item in listed]
    for row, (item, text) in enumerate(zip(listed, texts, strict=True), 1):
        if item is None or item != item or not text:
            raise InputError(f"the id of row {row} is missing: {item!r}")
    return Ids(texts)


def _in_row_order(ids: Any) -> list[Any]:
    if isinstance(ids, Mapping | Set):
        raise InputError(
            f"ids must be a list in the order of the item table's rows, not a {type(ids).__name__}. "
            "For a dict from id to row, give sorted(ids, key=ids.get)"
        )
    return ids.tolist() if isinstance(ids, Tensor) else list(ids)


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
