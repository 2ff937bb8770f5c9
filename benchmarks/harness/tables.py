"""A run's judged rows as the tables and texts that update_docs.py puts into the docs."""

from ..race import tables as race
from .case import OURS
from .verdict import COLUMNS, amount, cells, hardware, scaled_from


def for_docs(rows, machine, topics):
    """One table for each topic, named after its file, and the few that the README and the studies quote."""
    groups = {topic: [] for topic in topics}
    for row in rows:
        groups[row["topic"]].append(row)
    estimates = [row for row in groups["weak_spots"] if row["unit"] == "x"]
    groups["weak_spots"] = [row for row in groups["weak_spots"] if row not in estimates]
    epochs = [row for row in groups["training"] if row["what"] == "epoch"]
    groups["training"] = [row for row in groups["training"] if row not in epochs]
    tables = {topic: _by_case(group) for topic, group in groups.items() if topic != "race"} | {
        "epochs": _table(COLUMNS[1:], [cells(row)[1:] for row in epochs]),
        "headline": _pivot([row for row in epochs if row["who"] != "Popularity"], ["who"], "data", _brief),
        "race": race.table(groups.get("race", [])),
        "weak_spot_ratios": _pivot(estimates, ["data", "who"], "what", _brief),
    }
    absent = {name: "Not measured in this run." for name, table in tables.items() if not table["rows"]}
    return {
        "tables": {name: table for name, table in tables.items() if name not in absent},
        "texts": absent | {"hardware": f"{hardware(machine)}.", "targets": f"{tally(rows)}."},
    }


def tally(rows):
    met = [target["met"] for row in rows for target in row["targets"] if target["met"] is not None]
    return f"{sum(met)} of {len(met)} targets met"


def _by_case(rows):
    """Rivals side by side where they are few, otherwise one under another."""
    rivals = list(dict.fromkeys(row["who"] for row in rows if row["who"] != OURS))
    if len(rivals) > 2 or not any(row["who"] == OURS for row in rows):
        return _table(COLUMNS, [cells(row) for row in rows])
    cases = {}
    for row in rows:
        cases.setdefault((row["what"], row["data"]), {})[row["who"]] = row
    lines = []
    for key, group in cases.items():
        own = cells(group[OURS]) if OURS in group else [""] * len(COLUMNS)
        others = [_brief(group[who]) if who in group else "" for who in rivals]
        targets = "; ".join(filter(None, (cells(row)[-1] for row in group.values())))
        lines.append([*key, own[3], own[5], *others, targets])
    return _table([*COLUMNS[:2], OURS, COLUMNS[5], *rivals, COLUMNS[6]], lines)


def _pivot(rows, down, across, text):
    columns, lines = list(dict.fromkeys(row[across] for row in rows)), {}
    for row in rows:
        lines.setdefault(tuple(row[name] for name in down), {})[row[across]] = text(row)
    headings = ["model" if name == "who" else name for name in down]
    return _table(
        [*headings, *columns], [[*key, *(line.get(c, "") for c in columns)] for key, line in lines.items()]
    )


def _brief(row):
    notes = [amount(row["speedup"], "x")] if "speedup" in row else []
    notes += filter(None, [scaled_from(row)])
    return amount(row["value"], row["unit"]) + (f" ({', '.join(notes)})" if notes else "")


def _table(columns, lines):
    used = [index for index in range(len(columns)) if any(line[index] for line in lines)]
    return {"columns": [columns[i] for i in used], "rows": [[line[i] for i in used] for line in lines]}
