import json
from dataclasses import fields

import numpy as np
import pytest

from sasrec_fast import InputError, Objective, SASRecConfig
from sasrec_fast.spec.config import AdamSettings
from sasrec_fast.spec.settings import SETTING_TYPES, Settings

RENAMED = {
    (Objective, "exclude_seen"): "unseen_negatives",
    (AdamSettings, "eps"): "adam_eps",
    (AdamSettings, "lazy"): "lazy_adam",
}
OTHER_TEXT = {
    "wiring": "pre",
    "activation": "gelu",
    "positions": "none",
    "position_order": "start",
    "dropout_sites": "e",
    "padding": "zeroed",
    "scores": "cosine",
    "loss": "bpr",
    "sampling": "popularity",
    "sharing": "batch",
}
PARTS = {SASRecConfig: lambda s: s.config(9), Objective: Settings.objective, AdamSettings: Settings.adam}


@pytest.mark.parametrize("kind", PARTS)
def test_every_field_can_be_reached(kind):
    for field in (field for field in fields(kind) if field.name not in ("items", "columns")):
        old = getattr(PARTS[kind](Settings()), field.name)
        new = OTHER_TEXT.get(field.name) or {bool: not old, float: 0.5}.get(type(old), 10)
        changed = Settings().changed(**{RENAMED.get((kind, field.name), field.name): new})
        assert getattr(PARTS[kind](changed), field.name) == new != old


def test_json_gives_the_same_settings_back():
    settings = Settings.from_dict({"dim": np.int64(8), "lr": np.float32(0.5), "filters": 3}, {"filters": 16})
    assert Settings.from_dict(json.loads(json.dumps(settings.to_dict())), {"filters": 16}) == settings
    assert settings.own == {"filters": 3}


def test_a_misspelt_key_is_refused_with_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'dropout'"):
        Settings.from_dict({"droput": 0.1})


@pytest.mark.parametrize("name", SETTING_TYPES)
def test_every_setting_refuses_nonsense(name):
    negative = [] if SETTING_TYPES[name] is str else [-1, float("nan"), float("inf"), "3"]
    for value in ([1], *negative):
        with pytest.raises(InputError):
            Settings.from_dict({name: value})
