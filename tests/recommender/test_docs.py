import re
from pathlib import Path

from sasrec_fast.settings import SETTING_TYPES

DOCS = Path(__file__).parents[2] / "docs"


def test_the_python_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)), {})
    assert "printer-paper" in capsys.readouterr().out and (tmp_path / "lists.csv").exists()


def test_every_setting_is_described():
    page = (DOCS / "training.md").read_text()
    assert [name for name in SETTING_TYPES if f"`{name}`" not in page] == []
