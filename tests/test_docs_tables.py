import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

tool = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/update_docs.py")))


def page(request, body=""):
    return f"Before.\n\n<!-- results {request} -->\n{body}<!-- /results -->\n\nAfter.\n"


@pytest.fixture
def results(tmp_path):
    folder = tmp_path / "benchmarks/results"
    folder.mkdir(parents=True)
    ours = {"columns": ["model", "time", "note"], "rows": [["a", "1.5", "x|y"], ["b", "20", r"\1"]]}
    theirs = {"columns": ["name", "time"], "rows": [["b", "7"], ["c", "8"]]}
    result = {"tables": {"ours": ours, "theirs": theirs}, "texts": {"setup": "One core."}}
    (folder / "run.json").write_text(json.dumps(result))
    return folder


def test_the_docs_match_the_results():
    assert not [path.name for path, _ in tool.stale_pages()], "run: python benchmarks/update_docs.py"


def test_a_table_replaces_what_was_between_its_markers(results):
    table = "| model | time | note |\n| --- | --: | --- |\n| a | 1.5 | x\\|y |\n| b | 20 | \\1 |\n"
    assert tool.filled(page("run#ours", "old\n"), results) == page("run#ours", table)
    assert tool.filled(page("run#setup") * 2, results) == page("run#setup", "One core.\n") * 2


def test_tables_are_joined_by_their_first_columns(results):
    request = "run#ours | time = we;\n  run#theirs | time = they"
    table = "| model | we | they |\n| --- | --: | --: |\n| a | 1.5 |  |\n| b | 20 | 7 |\n"
    assert tool.filled(page(request), results) == page(request, table)


def test_rows_can_be_left_out(results):
    request, table = "run#ours | time | without x", "| model | time |\n| --- | --: |\n| b | 20 |\n"
    assert tool.filled(page(request), results) == page(request, table)


def test_an_edited_figure_is_found(results, tmp_path):
    fresh = tool.filled(page("run#ours"), results)
    (tmp_path / "README.md").write_text(fresh.replace("1.5", "0.5"))
    assert list(tool.stale_pages(tmp_path)) == [(tmp_path / "README.md", fresh)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (page("gone#ours"), "no result file"),
        (page("run#gone"), "only: ours, theirs, setup"),
        (page("run#ours | gone"), "no column 'gone'"),
        ("<!-- results run#ours -->\nprose\n" + page("run#setup"), "has no <!-- /results -->"),
    ],
)
def test_a_wrong_marker_is_refused(results, text, message):
    with pytest.raises(LookupError, match=message):
        tool.filled(text, results)
