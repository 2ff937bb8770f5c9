"""A model as an ONNX graph of standard ops, traced from `ReferenceSASRec`."""

import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..disk.atomic import replacing_file, write_json
from ..errors import InputError, require
from ..model.parameters import SASRecParameters
from ..model.reference import ReferenceSASRec
from ..ops.definition.signals import Mix, slots_of
from ..recommender import Recommender
from ..recommender.storage import OWN_FILES
from ..spec.columns import ASIDE, GAP, GAP_EDGES, TYPE
from ..spec.settings import Settings

FORMAT, VERSION = "sasrec-fast onnx", 1
_OPSET = 18
_DETAILS = {"events": torch.int64, "times": torch.float64}
# A protocol buffer holds 2 GiB, and the graph needs a little of that.
_LARGEST_BYTES = 2_100_000_000


class _Scorer(nn.Module):
    """`Recommender.recommend` up to the top-k, for left-padded histories [B, n] of any length."""

    popularity: Tensor

    def __init__(
        self, network: ReferenceSASRec, popularity: Tensor, mix: Mix | None, settings: Settings
    ) -> None:
        super().__init__()
        self.network, self.mix, self.exclude_seen = network, mix, settings.exclude_seen
        self.types, self.aim = settings.event_types, settings.aim
        self.details = ["events"] * bool(self.types) + ["times"] * settings.times
        self.register_buffer("popularity", popularity)

    def forward(self, histories: Tensor, details: list[Tensor]) -> Tensor:
        # Always max_len wide: where padding is attended, the number of pads is part of the answer.
        width = self.network.config.max_len
        window = F.pad(histories, (width, 0))[:, -width:]
        columns = self._columns(window, dict(zip(self.details, details, strict=True)))
        scores = self.network.user_vectors(window, columns) @ self.network.item_vectors().T
        if mix := self.mix:
            slots = slots_of(histories, mix.tables)
            scores = (scores + mix.bias).scatter_add(1, slots.items, slots.bonuses(mix.tables, mix.mixer))
        scores = torch.where(window[:, -1:] != 0, scores, self.popularity)
        hidden = F.pad(histories, (1, 0)) if self.exclude_seen else torch.zeros_like(window[:, :1])
        return scores.scatter(1, hidden, -torch.inf)

    def _columns(self, window: Tensor, details: dict[str, Tensor]) -> dict[str, Tensor]:
        """In both inputs, 0 is unknown."""
        width, columns = window.shape[1], {}
        if "events" in details:
            columns[TYPE] = types = F.pad(details["events"], (width, 0))[:, -width:] * (window != 0)
            if self.aim:
                aside = (types != 0) & (types != 1 + self.types.index(self.aim))
                columns[ASIDE] = F.pad(aside.long(), (0, 1))[:, 1:] * (window != 0)
        if "times" in details:
            times = F.pad(details["times"], (width + 1, 0))[:, -width - 1 :]
            edges = times.new_tensor(GAP_EDGES)
            steps = 1 + ((times[:, 1:] - times[:, :-1])[..., None] >= edges).sum(2)
            columns[GAP] = steps * ((times[:, 1:] != 0) & (times[:, :-1] != 0)) * (window != 0)
        return columns


def export_onnx(
    model: Recommender, path: str | os.PathLike[str], *, exclude_seen: bool | None = None
) -> Path:
    """Writes the graph, and beside it the id list, whose path is returned.

    The graph takes `histories`, int64 [batch, length], and gives `scores`, [batch, items + 1]. An item's
    number in both is its index in the id list; 0 is padding, and is null there.
    """
    for library in ("onnx", "onnxscript"):
        require(library, "onnx")
    path = Path(path)
    if path.resolve().name in OWN_FILES and path.resolve().with_name("model.json").exists():
        raise InputError(f"{path} is part of the model: choose another name")
    if exclude_seen is None:
        exclude_seen = model.settings.exclude_seen
    scorer = _scorer(model, exclude_seen)
    with (
        replacing_file(path) as graph_draft,
        replacing_file(ids_path := path.with_suffix(".ids.json")) as ids_draft,
    ):
        program = _traced(scorer)
        notes = {"format": FORMAT, "version": str(VERSION), "exclude_seen": str(exclude_seen).lower()}
        notes |= {"event_types": json.dumps([None, *scorer.types])} if scorer.types else {}
        program.model.metadata_props.update(notes)
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with the paths of this machine
        graph_draft.write_bytes(_with_defaults(program.model_proto).SerializeToString())
        write_json(ids_draft, [None, *model.items])
    return ids_path


def _scorer(model: Recommender, exclude_seen: bool) -> _Scorer:
    source = model.learner.network
    if not isinstance(source, SASRecParameters):
        raise InputError(f"only a SASRec exports to ONNX, not a {model.settings.model}: use --vectors")
    if model.settings.block:
        raise InputError("a model with a block of your own does not export to ONNX: use export_vectors")
    state = {name: tensor.detach().cpu().float() for name, tensor in source.state_dict().items()}
    signals = model.learner.signals
    mix = signals.to(torch.device("cpu")).mix if signals else None
    popularity = torch.full((len(model.items) + 1,), -torch.inf)
    stored = [*state.values(), popularity, *([mix.bias, *mix.tables[:-1]] if mix else [])]
    if (size := sum(tensor.nbytes for tensor in stored)) > _LARGEST_BYTES:
        raise InputError(f"the model is {size / 1e9:.1f} GB, and an ONNX file holds 2.1 GB: use --vectors")
    with torch.random.fork_rng(devices=[]):
        network = ReferenceSASRec(source.config)
    network.load_state_dict(state, assign=True)
    popular = model.recommend([], len(model.items), warn=False)
    popularity[model.items.rows(popular.items)] = torch.tensor([share for _, share in popular])
    return _Scorer(network, popularity, mix, model.settings.changed(exclude_seen=exclude_seen)).eval()


def _with_defaults(model: Any) -> Any:
    """An input that has an initializer may be left out. That single 0 is spread over the histories."""
    from onnx import helper, numpy_helper

    graph = model.graph
    for given in graph.input[1:]:
        name = given.name.removeprefix("all_")
        graph.node.insert(0, helper.make_node("Expand", [name, f"{name}_shape"], [given.name]))
        graph.node.insert(0, helper.make_node("Shape", ["histories"], [f"{name}_shape"]))
        graph.initializer.append(
            numpy_helper.from_array(torch.zeros(1, 1, dtype=_DETAILS[name]).numpy(), name)
        )
        given.CopyFrom(helper.make_tensor_value_info(name, given.type.tensor_type.elem_type, [None, None]))
    return model


def _traced(scorer: _Scorer) -> "torch.onnx.ONNXProgram":
    # The exporter talks of libraries that we do not use, of its optimizer, and of its own deprecated calls.
    levels = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    details = [torch.ones(2, 3, dtype=_DETAILS[name]) for name in scorer.details]
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                scorer,
                (torch.ones(2, 3, dtype=torch.int64), details),
                input_names=["histories", *(f"all_{name}" for name in scorer.details)],
                output_names=["scores"],
                dynamic_shapes=(
                    {0: "batch", 1: "length"},
                    [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for _ in details],
                ),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
    assert program is not None
    return program
