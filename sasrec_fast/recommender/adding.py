"""Items that join a trained model without events. They take the rows after those that training had."""

from dataclasses import replace

import numpy as np
import torch

from ..errors import InputError
from ..features.catalogue import Features
from ..features.rows import RowMap
from ..spec.settings import SASREC_MODELS
from ..training.cold import hold_back
from ..training.guidance import item_tables
from ..training.models import resized, stock_modes
from .describing import Described
from .model import Model
from .source import logger


def add_items(model: Model, described: Described) -> Model:
    """A new model, in which every old item has its old score."""
    settings = model.learner.settings
    if settings.model not in SASREC_MODELS:
        raise InputError(f"only a SASRec takes new items without training, not a {settings.model} model")
    features = described.features(settings.changed(features="auto"), model.items, model)
    if features is None:
        raise InputError(
            "a new item is placed among the old ones that are described like it, and the model has no such "
            "descriptions. Give a file that describes the old items too, or train with --items"
        )
    if not (features.from_words or settings.text_model or described.vectors):
        raise InputError("this model learnt from item vectors, so new items need theirs: give --item-vectors")
    grown = with_described(replace(model, version=""), features)
    grown.describe(described.info)
    if lacking := int((grown.items.rows(described.info.ids) == 0).sum()):
        logger.info(
            f"left out {lacking:,} new items that have no {'vector' if described.vectors else 'text'}"
        )
    return grown


def with_described(model: Model, features: Features) -> Model:
    """With these features, and with every item of theirs that the model lacks."""
    items, first = model.items.grown(features.items), len(model.items) + 1
    if (more := len(items) - len(model.items)) == 0:
        return replace(model, features=features)
    learner, counts = resized(model.learner, len(items)), np.pad(model.counts, (0, more))
    vectors = features.of(items).to(learner.device)
    known = counts > 0 if counts.any() else np.arange(len(counts)) < first - model.added
    with stock_modes():
        row_map = RowMap(vectors, torch.from_numpy(known).to(learner.device))
        for table in item_tables(learner):
            table[first:] = row_map.rows_for(table, vectors[first:])
        hold_back(learner, np.arange(first, len(counts)), counts)
    return replace(
        model, learner=learner, items=items, counts=counts, features=features, added=model.added + more
    )


def without_added(model: Model) -> Model:
    """What training goes on from: dead stock would waste its negatives. The descriptions stay."""
    if not model.added:
        return model
    items = model.trained_items
    learner, counts = resized(model.learner, len(items)), model.counts[: len(items) + 1]
    return replace(model, learner=learner, items=items, counts=counts, added=0)
