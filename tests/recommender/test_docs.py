"""The manual's examples, on small logs. tests/serve/test_tutorial.py runs the shop's tutorial."""

import re
import shlex
from functools import partialmethod
from pathlib import Path

import pytest
from click.testing import CliRunner

from sasrec_fast import Recommender
from sasrec_fast.cli import main
from sasrec_fast.data import shop_log, write_csv
from sasrec_fast.spec.settings import SETTING_TYPES

ROOT = Path(__file__).parents[2]
QUICK = {"dim": 16, "epochs": 2}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    text = (ROOT / page).read_text().replace("paper-ml-1m", "events.csv")
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def run_commands(page):
    """Gives each command's stdout."""
    quick, said = [f"--{name}={value}" for name, value in QUICK.items()], []
    for command in re.findall(r"^sasrec-fast (.*)", blocks(page, "sh"), re.MULTILINE):
        words = shlex.split(command, comments=True)
        done = CliRunner().invoke(main, words + quick * (words[0] == "train"), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        said.append(done.stdout)
    return said


def run_python(page, **names):
    exec(blocks(page, "python"), names)
    return names


def test_the_python_examples_run(capsys):
    run_python("docs/python.md")
    assert "printer-paper" in capsys.readouterr().out and Path("lists.csv").exists()


def test_the_readmes_quick_start_runs(capsys, monkeypatch):
    items = ["laptop", "mouse", "printer", "paper"]
    rows = [f"{user},{item},{time}\n" for user in "ab" for time, item in enumerate(items)]
    Path("events.csv").write_text("user,item,time\n" + "".join(rows))
    assert "paper" in run_commands("README.md")[-1] and Path("lists.csv").exists()
    monkeypatch.setattr(Recommender, "__init__", partialmethod(Recommender.__init__, **QUICK))
    run_python("README.md")
    assert "paper" in capsys.readouterr().out


def test_the_researchers_tutorial_runs():
    write_csv(shop_log(100), "events.csv")
    *_, evaluated, _, compared = run_commands("docs/research.md")
    assert "tail" in evaluated and "95%" in compared
    assert len(Path("ranks.csv").read_text().splitlines()) == 1 + 100
    assert len(run_python("docs/research.md")["model"].recommend(["laptop"])) == 10


def test_the_guides_python_runs(capsys):
    pytest.importorskip("onnxruntime")
    from sasrec_fast.compat import export_onnx

    model = Recommender("paper-sparse", blocks=0, **QUICK).fit(shop_log(100))
    run_python("docs/features.md", model=model)
    assert "WarpSampler" in run_python("docs/drop-in.md")
    export_onnx(model, "model.onnx")
    capsys.readouterr()
    run_python("docs/serving.md")
    assert capsys.readouterr().out == f"{model.recommend(['laptop', 'mouse']).items}\n"


def test_every_setting_is_described():
    page = (ROOT / "docs/training.md").read_text()
    assert [name for name in SETTING_TYPES if f"`{name}`" not in page] == []
