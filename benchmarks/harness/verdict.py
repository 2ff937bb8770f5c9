"""From a run's rows to ratios, shares of peak and met or missed targets."""

from .case import OURS

COLUMNS = ("case", "data", "who", "median", "we are faster by", "GFLOP/s (of peak)", "target")
LEGEND = "Ranges span the quartiles. (from 5%) marks a time scaled up from that share of the work."


def judged(rows, peak):
    """The rows, with each comparison together and ours first, and what follows from them."""
    groups = {}
    for row in rows:
        groups.setdefault((row["what"], row["data"]), []).append(dict(row))
    result = []
    for group in groups.values():
        ours = next((row for row in group if row["who"] == OURS), None)
        for row in sorted(group, key=lambda row: row is not ours):
            if ours is not None and row is not ours and "low" in row and "low" in ours:
                row["speedup"] = row["value"] / ours["value"]
                row["speedup_range"] = [row["low"] / ours["high"], row["high"] / ours["low"]]
            elif row.get("details", {}).get("out_of_reach"):  # a quality that we never reach
                row["speedup"], row["speedup_range"] = 0, [0, 0]
            if "flops" in row:
                row["gflops"] = row["flops"] / row["value"] / 1e9
                if peak:
                    row["peak_share"] = row["gflops"] / peak
            result.append(row | {"targets": list(_targets(row))})
    return result


def cells(row):
    """A judged row as text, under `COLUMNS`."""
    median = amount(row["value"], row["unit"])
    if share := scaled_from(row):
        median += f" ({share})"
    speedup = rate = ""
    if "speedup" in row:
        low, high = map(_digits, row["speedup_range"])
        speedup = amount(row["speedup"], "x") + (f" ({low} to {high})" if low != high else "")
    if "gflops" in row:
        rate = _digits(row["gflops"]) + (f" ({row['peak_share']:.0%})" if "peak_share" in row else "")
    words = {True: "met", False: "MISSED", None: "not compared"}
    targets = "; ".join(f"{target['goal']}: {words[target['met']]}" for target in row["targets"])
    return [row["what"], row["data"], row["who"], median, speedup, rate, targets]


def scaled_from(row):
    return f"from {100 * row['timed_share']:.2g}%" if row.get("timed_share", 1) < 1 else ""


def aligned(rows):
    table = [COLUMNS, *map(cells, rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]


def hardware(machine):
    peak = f", fp32 peak {machine['peak_gflops']:.0f} GFLOP/s" if machine.get("peak_gflops") else ""
    gpu = f", {machine['gpu']}" if "gpu" in machine else ""
    threads = f"{machine['threads']} of {machine['cores']} cores"
    return f"{machine['processor']}, {threads}{peak}{gpu}, torch {machine['torch']}"


def amount(value, unit):
    if unit == "s" and 0 < value < 0.1:
        value, unit = (value * 1e3, "ms") if value >= 1e-4 else (value * 1e6, "us")
    return f"{_digits(value)}{'' if unit in ('x', '%') else ' '}{unit}".strip()


def _digits(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _targets(row):
    if "at_most" in row:
        yield {
            "goal": f"at most {amount(row['at_most'], row['unit'])}",
            "met": row["value"] <= row["at_most"],
        }
    for name, figure, goal in (
        ("at_least", "value", lambda bound: f"at least {amount(bound, row['unit'])}"),
        ("speedup_at_least", "speedup", lambda bound: amount(bound, "x")),
        ("peak_share_at_least", "peak_share", lambda bound: f"{bound:.0%} of peak"),
    ):
        bounds = row.get(name, [])
        for bound in bounds if isinstance(bounds, list) else [bounds]:
            yield {"goal": goal(bound), "met": row[figure] >= bound if figure in row else None}
