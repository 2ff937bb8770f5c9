import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn
from torch.testing import assert_close

from sasrec_fast import InputError, Recommender, ReferenceSASRec, SASRecConfig
from sasrec_fast.cli import main
from sasrec_fast.compat import SASRec, import_checkpoint
from sasrec_fast.compat.sources import SOURCES

ITEMS = 20
ARGS = Namespace(hidden_units=6, num_heads=2, num_blocks=2, maxlen=5, dropout_rate=0.0)


@pytest.fixture
def original(tmp_path, monkeypatch):
    """Initialised as the 2024 script does it, and saved as model.pth."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = SASRec(1, ITEMS, ARGS)
    model.item_emb.weight.data[0] = model.pos_emb.weight.data[0] = 0
    torch.save(model.state_dict(), "model.pth")
    return model


def cli(line):
    return CliRunner().invoke(main, line.split())


def assert_scores_as(original, model, name=str):
    found = model.recommend([name(3), name(9)], ITEMS, exclude_seen=False)
    scores = original.predict(None, [[0, 0, 0, 3, 9]], range(1, ITEMS + 1))[0].tolist()
    assert dict(found) == pytest.approx({name(row): score for row, score in enumerate(scores, 1)}, abs=1e-5)


def written_as(source, network):
    """A network's weights under a source's names. The golden files check the names that have one."""
    state = {}
    for own, keys in SOURCES[source].keys.items():
        for block in range(network.config.blocks):
            parts = network.state_dict()[own.format(block)].chunk(len(keys))
            for key, part in zip(keys, parts, strict=True):
                part = part.T if key.endswith("/kernel") else part
                state[key.format(block)] = part[None] if "conv1d" in key and part.ndim == 2 else part
    return state


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_evaluates_recommends_and_trains_on(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    network = ReferenceSASRec(SASRecConfig(ITEMS, 6, 2, 2, 5, ffn_dim=9, **SOURCES[source].form)).eval()
    np.savez("weights.npz", **written_as(source, network))
    done = cli(f"import weights.npz --source {source} --heads 2 --out old --json")
    assert json.loads(done.stdout)["items"] == ITEMS
    old = Recommender.load("old")
    assert old.network.config == network.config and source in cli("import --help").stdout.replace("\n", "")
    assert_close(torch.tensor(old.user_vectors([[4, 7]])), network.user_vectors([[0, 0, 0, 4, 7]]))

    rows = (f"{user},{(user + step) % (ITEMS + 2) + 1}\n" for user in range(30) for step in range(6))
    Path("log.csv").write_text("user,item\n" + "".join(rows))
    assert json.loads(cli("evaluate old log.csv --json").stdout)["users"] == 30
    done = cli("train log.csv --from old --out new --epochs 2 --eval-every 0 --json")
    assert np.isfinite(json.loads(done.stdout)["loss"]).all()
    new = Recommender.load("new")
    assert new.items.tolist()[:ITEMS] == old.items.tolist() and len(new.items) == ITEMS + 2
    assert new.settings.padding == network.config.padding
    assert 0 < np.abs(new.item_vectors()[:ITEMS] - old.item_vectors()).max() < 0.1


@pytest.mark.parametrize(
    "save",
    [
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
        lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
        lambda state, path: torch.save(
            {f"module._orig_mod.{key}": x.double() for key, x in state.items()}, path
        ),
        safetensors.torch.save_file,
    ],
)
def test_the_usual_ways_to_save_all_load(original, save):
    save(original.state_dict(), "saved.bin")
    assert_scores_as(original, import_checkpoint("saved.bin", "pmixer-2024", 2))


def test_ids_come_from_a_list_or_a_file(original):
    ids = [f"00{row} é" for row in range(1, ITEMS + 1)]
    Path("ids.txt").write_bytes("\r\n".join([*ids, ""]).encode())
    Path("ids.json").write_text(json.dumps(["[PAD]", *ids]))
    for given in (ids, np.array(ids), "ids.txt", Path("ids.json")):
        assert_scores_as(
            original, import_checkpoint("model.pth", "pmixer-2024", 2, ids=given), "00{} é".format
        )


def test_options_reach_the_model(original):
    flags = "--activation gelu --eps 1e-5 --scores cosine --dropout 0.5 --max-len 5"
    assert cli(f"import model.pth --source pmixer-2024 --heads 2 --out m {flags}").exit_code == 0
    settings = Recommender.load("m").settings
    assert (settings.activation, settings.eps, settings.scores, settings.dropout) == (
        "gelu",
        1e-5,
        "cosine",
        0.5,
    )
    assert import_checkpoint("model.pth", "pmixer-2020", 2, max_len=6).settings.max_len == 6
    with pytest.raises(InputError, match="Did you mean 'activation'"):
        import_checkpoint("model.pth", "pmixer-2024", 2, activaton="gelu")


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def write_bad_files(state):
    whole = Path("model.pth").read_bytes()
    torch.save(state, "legacy", _use_new_zipfile_serialization=False)
    flipped = whole.index(state["item_emb.weight"][1].numpy().tobytes())
    contents = {
        "empty": b"",
        "cut": whole[: len(whole) // 2],
        "legacy-cut": Path("legacy").read_bytes()[:-50],
        "safetensors-cut": safetensors.torch.save(state)[:-50],
        "flipped": whole[:flipped] + b"1234" + whole[flipped + 4 :],
        "text": b"user,item\n1,2\n",
        "few": b"a\nb\n",
        "twice": b"a\n" * ITEMS,
        "map.json": b'{"a": 1}',
    }
    for name, content in contents.items():
        Path(name).write_bytes(content)
    objects = {
        "pickled": {"state_dict": state, "config": Marker()},
        "tensor": torch.ones(3),
        "gru": nn.GRU(2, 2).state_dict(),
        "fork": state | {"user_emb.weight": torch.ones(2, 6)},
        "partial": {key: tensor for key, tensor in state.items() if key != "last_layernorm.bias"},
        "misfit": state | {"forward_layers.1.conv2.bias": torch.ones(7)},
        "nan": state | {"last_layernorm.bias": torch.full((6,), torch.nan)},
    }
    for name, saved in objects.items():
        torch.save(saved, name)
    torch.save(objects["pickled"], "legacy-pickled", _use_new_zipfile_serialization=False)


def test_each_bad_input_has_its_own_message(original):
    write_bad_files(original.state_dict())
    messages = {
        "absent": "does not exist",
        ".": "is a folder",
        **dict.fromkeys(["empty", "cut", "legacy-cut", "safetensors-cut", "flipped"], "cut off or damaged"),
        "text": "not a checkpoint",
        "pickled": "weights_only=False",
        "legacy-pickled": "weights_only=False",
        "tensor": "not a state_dict",
        "gru": "not a SASRec from any known source",
        "fork": "adds 'user_emb.weight'",
        "partial": "lacks 'last_layernorm.bias'",
        "misfit": "do not fit together",
        "nan": "not finite",
        "model.pth --source recbole": "named as in pmixer-2020 or",
        "model.pth --source pmixer-2020": "as in pmixer-2024",
        "model.pth --source pmixer2024": "Did you mean 'pmixer-2024'",
        "model.pth --heads 4": "cannot have 4 heads; it could have 1, 2, 3, 6",
        "model.pth --max-len 6": "a max_len of 5, not 6",
        "model.pth --ids few": "another catalogue: it has 2 ids",
        "model.pth --ids twice": "listed twice",
        "model.pth --ids map.json": "must be a JSON list",
    }
    for arguments, message in messages.items():
        done = cli(f"import --source pmixer-2024 --heads 2 --out m {arguments}")
        assert done.exit_code == 1 and message in done.stderr, (arguments, done.stderr, done.exception)
    assert not Path("m").exists() and not Path("unpickled").exists()


@pytest.mark.parametrize("source", ["pmixer-2024", "rectools"])
def test_the_printed_lines_unwrap_a_pickled_checkpoint(original, source):
    saved = original
    if source == "rectools":
        state = written_as(source, ReferenceSASRec(SASRecConfig(2, 6, **SOURCES[source].form)))
        saved = {"state_dict": {f"torch_model.{key}": tensor for key, tensor in state.items()}}
        saved["hyper_parameters"] = {"item_external_ids": np.array(["PAD", "a", 7], object)}
    torch.save(saved, "whole.ckpt")
    advice = cli(f"import whole.ckpt --source {source} --heads 2 --out m").stderr
    exec("\n".join(line.strip() for line in advice.splitlines()[1:]))
    model = import_checkpoint("weights.pt", source, 2, ids="ids.json" if source == "rectools" else None)
    assert model.items.tolist()[:2] == (["a", "7"] if source == "rectools" else ["1", "2"])


def test_a_folder_that_is_no_model_is_left_alone(original):
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("kept")
    assert cli("import model.pth --source pmixer-2024 --heads 2 --out notes").exit_code == 1
    assert [file.name for file in Path("notes").iterdir()] == ["mine.txt"]


def test_a_model_that_is_replaced_can_be_brought_back(original):
    command = "import model.pth --source pmixer-2024 --out m --heads"
    assert cli(f"{command} 1").exit_code == 0 and not Path("m.previous").exists()
    assert "m.previous" in cli(f"{command} 2").stderr and Recommender.load("m").settings.heads == 2
    Path("m/weights.safetensors").write_bytes(b"")  # a damaged model must not push the whole one out
    assert "is damaged, so it is not kept" in cli(f"{command} 2").stderr
    assert cli("rollback m").exit_code == 0
    assert Recommender.load("m").settings.heads == 1


def test_a_file_of_ids_is_read_in_the_given_encoding(original):
    ids = [f"café {row}" for row in range(ITEMS)]
    Path("ids.txt").write_text("\n".join(ids), encoding="cp1252")
    command = "import model.pth --source pmixer-2024 --heads 2 --ids ids.txt --out m"
    assert "--encoding" in cli(command).stderr
    assert cli(f"{command} --encoding cp1252").exit_code == 0
    assert Recommender.load("m").items.tolist() == ids


def test_ids_are_stored_as_a_log_would_give_them(original):
    rows = range(1, ITEMS + 1)
    for given, name in ((torch.tensor(rows), str), ([f" e\u0301{row}\t" for row in rows], "\xe9{}".format)):
        assert_scores_as(original, import_checkpoint("model.pth", "pmixer-2024", 2, ids=given), name)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ({f"i{row}": row for row in range(ITEMS, 0, -1)}, "not a dict"),
        (set(range(ITEMS)), "not a set"),
        *(([*range(ITEMS - 1), gap], f"row {ITEMS} is missing") for gap in (None, " ", float("nan"))),
    ],
)
def test_ids_without_an_order_or_with_a_gap_are_refused(ids, message, original):
    with pytest.raises(InputError, match=message):
        import_checkpoint("model.pth", "pmixer-2024", 2, ids=ids)


def test_a_model_is_not_its_state_dict(original):
    with pytest.raises(InputError, match="a file or a state_dict, not a SASRec"):
        import_checkpoint(original, "pmixer-2024", 2)
