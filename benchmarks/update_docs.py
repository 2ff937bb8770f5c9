"""Fills the docs' tables from the files in benchmarks/results/. Run it with no arguments, or with --check.

A result file is JSON with `"tables": {NAME: {"columns": [...], "rows": [[...], ...]}}` and
`"texts": {NAME: "..."}`, all of it text. A page asks for one by the file's path, without `.json`:

    <!-- results FILE#NAME -->
    <!-- /results -->

`FILE#NAME | column | column = New heading` keeps only the first column and those named, and `| without TEXT`
drops the rows that hold this text. Several such parts, with `;` between them, are set side by side, matched
by their first columns, in the first part's order.
"""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^(<!-- results\s(.*?)-->\n)(.*?)^(?=<!-- /results -->)", re.DOTALL | re.MULTILINE)
_FIGURE = re.compile(r"[-+]?\.?\d|-?$")


def filled(page, results):
    blocks = _BLOCK.findall(page)
    if len(blocks) != len(re.findall(r"^<!-- results\s", page, re.MULTILINE)):
        raise LookupError("a results marker has no <!-- /results --> after it")
    return _BLOCK.sub(lambda found: f"{found[1]}{rendered(found[2], results)}\n", page)


def rendered(request, results):
    columns, rows = [], []
    for part in request.split(";"):
        source, *picks = (" ".join(piece.split()) for piece in part.split("|"))
        found = _look_up(source, results)
        if isinstance(found, str):
            return found
        names, cells = _picked(found, picks, source)
        if not columns:
            columns, rows = names, cells
        else:
            by_key = {row[0]: row[1:] for row in cells}
            rows = [row + by_key.get(row[0], [""] * len(names[1:])) for row in rows]
            columns = columns + names[1:]
    numeric = [i > 0 and all(_FIGURE.match(row[i]) for row in rows) for i in range(len(columns))]
    lines = [columns, ["--:" if right else "---" for right in numeric], *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _look_up(source, results):
    name, _, key = source.partition("#")
    path = results / f"{name}.json"
    if not path.exists():
        raise LookupError(f"there is no result file {name}.json")
    result = json.loads(path.read_text(encoding="utf-8"))
    entries = result.get("tables", {}) | result.get("texts", {})
    if key not in entries:
        raise LookupError(f"{name}.json has no {key!r}, only: {', '.join(entries)}")
    return entries[key]


def _picked(table, picks, source):
    unwanted = [pick.removeprefix("without ") for pick in picks if pick.startswith("without ")]
    rows = [row for row in table["rows"] if not any(text in cell for text in unwanted for cell in row)]
    columns, picks = table["columns"], [pick for pick in picks if not pick.startswith("without ")]
    kept = [(0, columns[0])] if picks else list(enumerate(columns))
    for pick in picks:
        name, _, heading = pick.partition(" = ")
        if name not in columns:
            raise LookupError(f"{source} has no column {name!r}, only: {', '.join(columns)}")
        kept.append((columns.index(name), heading or name))
    return [heading for _, heading in kept], [[row[i] for i, _ in kept] for row in rows]


def stale_pages(root=ROOT):
    """Each page that differs from the results, with the text that it should have."""
    for path in [*root.glob("*.md"), *sorted(root.glob("docs/**/*.md"))]:
        old = path.read_text(encoding="utf-8")
        try:
            new = filled(old, root / "benchmarks/results")
        except LookupError as error:
            raise LookupError(f"{path.relative_to(root)}: {error}") from None
        if new != old:
            yield path, new


if __name__ == "__main__":
    check = sys.argv[1:] == ["--check"]
    if sys.argv[1:] and not check:
        sys.exit(__doc__)
    try:
        stale = list(stale_pages())
    except LookupError as error:
        sys.exit(f"error: {error}")
    for path, text in stale:
        print("out of date:" if check else "updated", path.relative_to(ROOT))
        if not check:
            path.write_text(text, encoding="utf-8")
    sys.exit(check and bool(stale))
