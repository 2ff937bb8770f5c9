import dataclasses
import json
import math

import numpy as np
import pytest

from sasrec_fast import InputError, Objective, SASRecConfig
from sasrec_fast.spec.config import AdamSettings


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"items": 0}, "items must be between 1"),
        ({"items": 2**30}, "items must be between 1"),
        ({"dim": 50, "heads": 3}, "cannot be split among 3 heads"),
        ({"dim": 50.0}, "whole number"),
        ({"heads": True}, "whole number"),
        ({"blocks": -1}, "blocks must be between 0"),
        ({"ffn_dim": 0}, "ffn_dim"),
        ({"dropout": 1}, "below 1"),
        ({"dropout": math.nan}, "dropout"),
        ({"dropout": "0.2"}, "dropout"),
        ({"eps": 0}, "above 0"),
        ({"final_eps": math.inf}, "final_eps"),
        ({"attention_span": 0}, "attention_span must be between 1"),
        ({"attention_span": True}, "attention_span must be a whole number"),
        ({"attention_span": 8, "padding": "zeroed"}, "attention_span needs padding to be masked"),
        ({"wiring": "papr"}, "Did you mean 'paper'"),
        ({"padding": None}, "must be text"),
        ({"residuals": "no"}, "true or false"),
        ({"dropout_sites": "ex"}, "dropout site 'x'"),
    ],
)
def test_a_bad_config_names_its_field(fields, message):
    with pytest.raises(InputError, match=message):
        SASRecConfig(**{"items": 9, **fields})


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        (Objective, "loss", "hinge"),
        (Objective, "negatives", 0),
        (Objective, "sharing", "user"),
        (Objective, "sampling", "hard"),
        (Objective, "temperature", 0),
        (Objective, "calibration", 1.5),
        (AdamSettings, "beta2", 1),
        (AdamSettings, "clip", -1),
        (AdamSettings, "lazy", 1),
    ],
)
def test_bad_training_settings(kind, field, value):
    with pytest.raises(InputError, match=field):
        kind(**{field: value})


def test_numpy_numbers_survive_json():
    config = SASRecConfig(np.int64(9), dim=np.int32(8), dropout=np.float32(0.5))
    assert SASRecConfig(**json.loads(json.dumps(dataclasses.asdict(config)))) == config


def test_gbce_runs_from_bce_to_full_calibration():
    assert Objective("gbce", 10, calibration=0).beta(101) == 1
    assert Objective("gbce", 10, calibration=1).beta(101) == pytest.approx(0.1)
    assert (
        Objective("gbce", 500).beta(101) == Objective("bce", 10).beta(101) == Objective("gbce").beta(1) == 1
    )
