"""Writes a study's files: a CSV for each table, a PNG for each figure, a JSON summary and one HTML page."""

import base64
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from .. import __version__
from ..disk.atomic import read_json, replacing_file, write_json
from ..errors import InputError
from ..recommender.recommendations import csv_cell
from .lab import Lab
from .machine import describe
from .plots import png
from .result import Figure, Result, Table

_FORMAT = 1
_CSS = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1b1b; background: #fff; max-width: 72rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2.2rem 0 .4rem; font-size: 1.2rem } p, li { max-width: 52rem }
.quiet { color: #555 } .warning { border-left: 4px solid #d55e00; padding: .3rem .8rem; background: #fdf3ec }
.wide { overflow-x: auto } img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: right; unicode-bidi: plaintext }
th { border-bottom: 2px solid #555; vertical-align: bottom } .text { text-align: left }
"""


def summarise(study: str, result: Result, lab: Lab, command: str, data_name: str) -> dict[str, Any]:
    log, machine, base = lab.split.log, describe(), lab.base.to_dict()
    counts = {"users": len(log.users), "items": len(log.items), "events": log.histories.events}
    sizes = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    where = machine.get("gpu", lab.base.device) if lab.base.device != "cpu" else machine["processor"]
    threads = f", {machine['threads']} of {machine['cores']} cores" * (study in ("speed", "scaling"))
    caveats = [
        "A quick look: a sample of users, small batches and few epochs. Do not quote it."
    ] * lab.options.quick
    if lab.cuts and lab.runs:
        caveats.append(f"Training was cut short of the preset's. {' '.join(lab.cuts)}")
    caveats += list(dict.fromkeys(f"{run.job.name}: {run.status}." for run in lab.runs if not run.done))
    if elsewhere := sorted({run.processor for run in lab.runs} - {"", machine["processor"]}):
        caveats.append(f"Runs from the cache were trained on {' and '.join(elsewhere)}.")
    hardware = f"{where}{threads}, {lab.base.precision}, torch {machine['torch']}"
    return {
        "format": _FORMAT,
        "study": study,
        "version": __version__,
        "data": {"name": data_name, **counts, "fingerprint": lab.fingerprint},
        "machine": machine,
        "command": command,
        "findings": result.findings,
        "caveats": caveats,
        "texts": {
            "data": f"{data_name}: {sizes}; {lab.split.description}; preset {lab.preset}.",
            "hardware": f"{hardware}.",
            "setup": " ".join([f"`{command}` on {hardware}.", *caveats]),
            "findings": " ".join(result.findings),
        },
        "tables": {
            table.name: {"columns": list(table.columns), "rows": table.texts()}
            for table in result.parts
            if isinstance(table, Table) and table.shown and not table.names_items
        },
        "settings": base,
        "runs": [
            {"name": run.job.name, "status": run.status, "backend": run.backend}
            | {"changes": {k: v for k, v in run.job.settings.to_dict().items() if base.get(k, ...) != v}}
            for run in lab.runs
        ],
        "files": [f"{study}.html", *(_file_name(study, part) for part in result.parts)],
        **result.extra,
    }


def check_folder(study: str, out: Path) -> None:
    """Before any work: that files can be written, and that none of another's would be replaced."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file: --out takes a folder")
    taken = [path for path in (out / f"{study}.json", out / f"{study}.html") if path.exists()]
    if taken and _earlier_files(study, out) is None:
        raise InputError(f"{taken[0]} was not written by this study: move it, or choose another --out")
    probe = out / f".{study}.probe"
    out.mkdir(parents=True, exist_ok=True)
    probe.touch()
    probe.unlink(missing_ok=True)


def write(study: str, result: Result, summary: dict[str, Any], out: Path) -> None:
    pictures = {part.name: png(part) for part in result.parts if isinstance(part, Figure)}
    stale = set(_earlier_files(study, out) or ()) - set(summary["files"])
    with replacing_file(out / f"{study}.json") as draft:
        write_json(draft, summary, indent=1)
    for part in result.parts:
        with replacing_file(out / _file_name(study, part)) as draft:
            if isinstance(part, Figure):
                draft.write_bytes(pictures[part.name])
            else:
                _write_csv(draft, part)
    with replacing_file(out / f"{study}.html") as draft:
        draft.write_text("\n".join(_page(result, summary, pictures)), encoding="utf-8", errors="replace")
    for path in out.glob(f"{study}-*"):
        if path.name in stale:
            path.unlink(missing_ok=True)


def _earlier_files(study: str, out: Path) -> list[str] | None:
    try:
        summary = read_json(out / f"{study}.json")
        return [str(name) for name in summary["files"]] if summary["study"] == study else None
    except (OSError, InputError, KeyError, TypeError):
        return None


def _file_name(study: str, part: Table | Figure) -> str:
    return f"{study}-{part.name}.{'csv' if isinstance(part, Table) else 'png'}"


def _write_csv(path: Path, table: Table) -> None:
    def plain(cell: Any) -> str:
        return "" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else csv_cell(str(cell))

    lines = (",".join(map(plain, row)) + "\n" for row in (table.columns, *table.rows))
    path.write_text("".join(lines), encoding="utf-8", errors="replace", newline="")


def _page(result: Result, summary: dict[str, Any], pictures: dict[str, bytes]) -> Iterator[str]:
    texts, policy = summary["texts"], "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    yield '<!doctype html><html lang="en"><head><meta charset="utf-8">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"{_tag('title', result.title)}<style>{_CSS}</style></head><body>{_tag('h1', result.title)}"
    yield _tag("p", f"{texts['data']} {texts['hardware']}", "quiet")
    yield f"<p>{_tag('code', summary['command'])}</p>"
    yield from (_tag("p", caveat, "warning") for caveat in summary["caveats"])
    yield from (_tag("p", finding) for finding in result.findings)
    for part in result.parts:
        if isinstance(part, Table) and not part.shown:
            continue
        yield _tag("h2", part.title) + (_tag("p", part.caption, "quiet") if part.caption else "")
        if isinstance(part, Figure):
            encoded = base64.b64encode(pictures[part.name]).decode()
            yield f'<img alt="{escape(part.title)}" src="data:image/png;base64,{encoded}">'
        else:
            yield f'<div class="wide"><table>{_row("th", list(part.columns), part)}'
            yield from (_row("td", row, part) for row in part.texts())
            yield "</table></div>"
    yield f"<h2>Method</h2><ul>{''.join(_tag('li', line) for line in result.method)}</ul>"
    settings = ", ".join(f"{name}={value}" for name, value in summary["settings"].items())
    yield f"<details><summary>Settings</summary>{_tag('p', settings, 'quiet')}</details></body></html>\n"


def _row(tag: str, cells: list[str], table: Table) -> str:
    kinds = ("text" * (kind == "text") for kind in table.columns.values())
    return f"<tr>{''.join(_tag(tag, cell, kind) for cell, kind in zip(cells, kinds, strict=True))}</tr>"


def _tag(name: str, text: str, style: str = "") -> str:
    """All text reaches the page through here."""
    opening = f'{name} class="{style}"' if style else name
    return f"<{opening}>{escape(text)}</{name}>"
