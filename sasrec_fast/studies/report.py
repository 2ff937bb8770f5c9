"""Writes a study's files: tables as CSV and LaTeX, figures as PNG, a JSON summary and one HTML page."""

import base64
import tempfile
from pathlib import Path
from typing import Any

import jinja2

from ..data.cells import csv_cell
from ..disk.atomic import read_json, replacing_file, write_json
from ..errors import InputError
from ..version import __version__
from .lab import Lab
from .latex import latex
from .machine import describe
from .plots import png
from .result import Figure, Result, Table

_FORMAT = 1
_PAGES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
)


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
        "files": [
            f"{study}.html",
            *(f"{study}-{part.name}.{kind}" for part in result.parts for kind in _kinds(part)),
        ],
        **result.extra,
    }


def check_folder(study: str, out: Path) -> None:
    """Before any work: that files can be written, and that none of another's would be replaced."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file: --out takes a folder")
    taken = [path for path in (out / f"{study}.json", out / f"{study}.html") if path.exists()]
    if taken and _earlier_files(study, out) is None:
        raise InputError(f"{taken[0]} was not written by this study: move it, or choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out).close()


def write(study: str, result: Result, summary: dict[str, Any], out: Path) -> None:
    files = {}
    shown: list[tuple[Table | Figure, str]] = []  # each with its picture, if it is one
    for part in result.parts:
        stem = f"{study}-{part.name}"
        if isinstance(part, Figure):
            files[f"{stem}.png"] = picture = png(part)
            shown.append((part, base64.b64encode(picture).decode()))
        else:
            files[f"{stem}.csv"] = _csv(part).encode(errors="replace")
            if part.shown:
                files[f"{stem}.tex"] = latex(part).encode(errors="replace")
                shown.append((part, ""))
    page = _PAGES.get_template("report.html.jinja").render(summary, result=result, shown=shown)
    files[f"{study}.html"] = page.encode(errors="replace")
    stale = set(_earlier_files(study, out) or ()) - set(files)
    with replacing_file(out / f"{study}.json") as draft:
        write_json(draft, summary, indent=1)
    for name, content in files.items():
        with replacing_file(out / name) as draft:
            draft.write_bytes(content)
    for path in out.glob(f"{study}-*"):
        if path.name in stale:
            path.unlink(missing_ok=True)


def _earlier_files(study: str, out: Path) -> list[str] | None:
    try:
        summary = read_json(out / f"{study}.json")
        return [str(name) for name in summary["files"]] if summary["study"] == study else None
    except (OSError, InputError, KeyError, TypeError):
        return None


def _kinds(part: Table | Figure) -> list[str]:
    return ["png"] if isinstance(part, Figure) else ["csv", "tex"][: 1 + part.shown]


def _csv(table: Table) -> str:
    def plain(cell: Any) -> str:
        return "" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else csv_cell(str(cell))

    return "".join(",".join(map(plain, row)) + "\n" for row in (table.columns, *table.rows))
