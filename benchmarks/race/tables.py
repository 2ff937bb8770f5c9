"""The race's rows as a table for the docs, and the two verdicts that end a run."""

from statistics import fmean, median

from sasrec_fast.studies.options import LABELS

from ..harness.case import OURS
from ..harness.verdict import amount

CLAIM = 10  # the paper's order of magnitude
GOAL = "to the best quality of "
_COLUMNS = (
    "data",
    "rival",
    "its best NDCG@10",
    "its epochs",
    "its time",
    "our epochs",
    "our time",
    "our lead",
    "at half its epochs",
)


def table(rows):
    ours = {(row["what"], row["data"]): row for row in rows if row["who"] == OURS}
    lines = []
    for row in (row for row in rows if row["who"] != OURS):
        own = ours.get((row["what"], row["data"]))
        reached = (
            [*_effort(own), amount(row["speedup"], "x"), _lead_at_half(row, own)]
            if own
            else ["", "never", "", ""]
        )
        lines.append([row["data"], row["what"].removeprefix(GOAL), _quality(row), *_effort(row), *reached])
    return {"columns": list(_COLUMNS), "rows": lines}


def verdicts(rows):
    """Whether we are an order of magnitude faster than the paper's two rivals, by each measure."""
    rivals, lines = [LABELS["caser"], LABELS["gru4rec"]], []
    for measure, cases in (
        ("By epoch", {"epoch": rivals}),
        ("By seconds to quality", {f"{GOAL}{name}, tuned": [f"{name}, tuned"] for name in rivals}),
    ):
        for place in ("", ", on the GPU"):
            leads = {
                f"{row['who']}, on {row['data']}": row.get("speedup", 0)
                for what, names in cases.items()
                for row in rows
                if row["what"] == what + place and row["who"] in names
            }
            lines += [f"{measure}{place}: {_claim(leads)}."] if leads else []
    return lines


def timed_curve(row):
    """The first seed's pairs of seconds and NDCG@10."""
    setup, epoch = map(median, zip(*row["details"]["laps"], strict=True))
    return [(setup + count * epoch, quality) for count, quality in row["details"]["curve"]]


def _lead_at_half(row, own):
    """A rival's last doubling buys it little, so the lead before it is shown too."""
    finish = row["details"]["epochs"]
    shorter = [
        point
        for point, (epochs, _) in zip(timed_curve(row), row["details"]["curve"], strict=True)
        if epochs < finish and 2 * epochs <= finish + 1
    ]
    if not shorter:
        return ""
    theirs, level = shorter[-1]
    return next(
        (amount(theirs / seconds, "x") for seconds, quality in timed_curve(own) if quality >= level), ""
    )


def _claim(leads):
    groups = {f"{CLAIM}x or more against": [], f"under {CLAIM}x against": []}
    for name, lead in leads.items():
        list(groups.values())[lead < CLAIM].append(f"{name} ({amount(lead, 'x') if lead else 'not reached'})")
    return "; ".join(f"{words} {' and '.join(names)}" for words, names in groups.items() if names)


def _quality(row):
    qualities = row["details"]["qualities"]
    spread = f" ({min(qualities):.3f} to {max(qualities):.3f})" if len(qualities) > 1 else ""
    return f"{fmean(qualities):.3f}{spread}"


def _effort(row):
    return [f"{row['details']['epochs']:.3g}", amount(row["value"], "s")]
