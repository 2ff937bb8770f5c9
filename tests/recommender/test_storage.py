import json
import resource
import shutil
from pathlib import Path

import pytest

from sasrec_fast import InputError, Recommender
from sasrec_fast.data import read_log, shop_log
from sasrec_fast.spec.settings import MODELS

STORED = Path(__file__).parent / "stored"
HISTORY = ["laptop", "mouse", "printer"]


@pytest.fixture
def folder(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:.* ignores dim")
@pytest.mark.parametrize("name", MODELS)
def test_every_model_comes_back_the_same(name, tmp_path):
    log = shop_log(40)
    model = Recommender(model=name, epochs=1, dim=8).fit(log, out=tmp_path, items={"tent": "Tent", "x": "y"})
    loaded = Recommender.load(tmp_path)
    assert loaded.recommend(HISTORY) == model.recommend(HISTORY) and loaded.recommend([]) == model.recommend(
        []
    )
    assert loaded.evaluate(log).to_dict() == model.report["test"]
    assert (loaded.settings, loaded.report, loaded.titles) == (model.settings, model.report, {"tent": "Tent"})
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".jsonl", ".safetensors"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_each_format_still_ranks_as_it_did(name, backend):
    """Trained on the generated shop log. Never remake one: add a folder for each new version."""
    expected = json.loads((STORED / f"{name}.json").read_text())
    found = Recommender.load(STORED / name, backend=backend).recommend(expected["history"])
    assert found.items == expected["items"]
    assert [score for _, score in found] == pytest.approx(expected["scores"], abs=1e-4)


def test_a_prepared_log_of_format_1_opens_whole():
    log = read_log(STORED / "prepared-1")
    histories = dict(zip(log.users, map(log.items.texts, log.histories), strict=True))
    assert histories == {"bo": ["tent"], "ann": ["17850.0", "tent"]}
    assert (log.moments() - 1_700_000_000).tolist() == [3, 1, 2]
    assert log.items.rows([17850]).all()


def edit(name, change):
    def apply(folder):
        stored = json.loads((folder / name).read_text())
        change(stored)
        (folder / name).write_text(json.dumps(stored))

    return apply


def zero_the_end(folder):
    content = (folder / "weights.safetensors").read_bytes()
    (folder / "weights.safetensors").write_bytes(content[:-4000] + bytes(4000))


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-20])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / "model.json").unlink(), "has no model.json"),
        (lambda folder: (folder / "weights.safetensors").unlink(), "lacks its weights.safetensors"),
        (cut("weights.safetensors"), "weights.safetensors is cut off"),
        (cut("model.json"), "model.json is cut off"),
        (cut("items.json"), "items.json is cut off"),
        (
            edit("items.json", lambda items: (items["ids"].pop(), items["events"].pop())),
            "different catalogues",
        ),
        (edit("items.json", lambda items: items.pop("events")), "items.json is cut off or damaged"),
        (edit("items.json", lambda items: items["ids"].reverse()), "items.json does not match its checksum"),
        (zero_the_end, "weights.safetensors does not match its checksum"),
        (lambda folder: (folder / "record.safetensors").unlink(), "lacks its record.safetensors"),
        (edit("model.json", lambda stored: stored.update(version=99)), "version 99.*Upgrade"),
        (edit("model.json", lambda stored: stored["settings"].update(dim=8)), "belongs to another model"),
        (edit("model.json", lambda stored: stored["settings"].update(dim=10**8)), "belongs to another model"),
        (edit("model.json", lambda stored: stored["settings"].update(dim="x")), "dim must be"),
        (edit("model.json", lambda stored: stored.update(settings=[])), "damaged"),
    ],
)
def test_each_failed_load_has_its_own_message(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        Recommender.load(folder)


@pytest.mark.parametrize("name", ["thesis.tex", "model.json"])
def test_a_folder_that_is_no_model_is_never_touched(model, tmp_path, name):
    (tmp_path / name).write_text("{}")
    for place in (tmp_path, tmp_path / name, tmp_path / name / "inside"):
        with pytest.raises(InputError, match="Choose another --out"):
            model.save(place)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_a_full_disk_leaves_the_old_model_whole(model, folder):
    before, limits = contents(folder.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match="nothing was replaced"):
            model.save(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder.parent) == before
