import re
from pathlib import Path

from click.testing import CliRunner

from sasrec_fast.cli import main
from sasrec_fast.spec.settings import SETTING_TYPES

DOCS = Path(__file__).parents[2] / "docs"


def test_the_python_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)), {})
    assert "printer-paper" in capsys.readouterr().out and (tmp_path / "lists.csv").exists()


def test_the_readmes_quick_start_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    items = ["laptop", "mouse", "printer", "paper"]
    rows = [f"{user},{item},{time}\n" for user in "ab" for time, item in enumerate(items)]
    Path("events.csv").write_text("user,item,time\n" + "".join(rows))
    readme = (DOCS.parent / "README.md").read_text()
    commands = re.findall(
        r"^sasrec-fast ((?:train events.csv|recommend model) [^#\n]*)", readme, re.MULTILINE
    )
    results = [CliRunner().invoke(main, command) for command in commands]
    assert [result.exit_code for result in results] == [0] * len(commands)
    assert "paper" in results[-1].stdout
    exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], {})
    assert "paper" in capsys.readouterr().out


def test_every_setting_is_described():
    page = (DOCS / "training.md").read_text()
    assert [name for name in SETTING_TYPES if f"`{name}`" not in page] == []
