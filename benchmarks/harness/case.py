"""How a case times things and reports figures."""

import time

import numpy as np
import torch

OURS = "sasrec-fast"


class Case:
    """What the `case` fixture gives. Check the answer first, then call `time` or `report`."""

    def __init__(self, benchmark, rows, topic, tiny):
        self.benchmark, self.rows, self.topic, self.tiny = benchmark, rows, topic, tiny
        self.timed = False

    def time(self, what, function, *, rounds=5, warmup=0, scale=1.0, plus=0.0, setup=None, **facts):
        """Times `function()`, and gives the median in seconds. `facts` are as for `record`.

        `setup()` runs before each round, untimed. Times are multiplied by `scale`: 20 if a call does a
        twentieth of `what`, which the table then says; 1 / 20 if it does `what` twenty times. `plus`
        seconds are then added.
        """
        samples = []

        def once():
            start = time.perf_counter()
            function()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) * scale + plus)

        def prepare():
            if setup is not None:
                setup()

        rounds, warmup = (1, 0) if self.tiny else (rounds, warmup)
        if self.timed:  # pytest-benchmark takes one function a case
            for _ in range(warmup + rounds):
                prepare()
                once()
        else:
            self.timed = True
            self.benchmark.group = ", ".join(filter(None, [what, _name(facts.get("data"))]))
            self.benchmark.extra_info["scale"] = scale
            self.benchmark.pedantic(once, setup=prepare, rounds=rounds, warmup_rounds=warmup)
        return self.record(what, samples[-rounds:], timed_share=min(1.0, 1 / scale), **facts)

    def record(
        self,
        what,
        seconds,
        *,
        data=None,
        who=OURS,
        flops=None,
        timed_share=1.0,
        at_most=None,
        speedup_at_least=None,
        peak_share_at_least=None,
        details=None,
    ):
        """Adds times taken elsewhere, and gives their median.

        Rows with the same `what` and `data` (a Dataset or a name) are compared with ours at the end.
        `flops` is the useful work in one `what`. The targets are seconds, how many times faster than this
        rival we must be, and a share of the machine's fp32 peak from 0 to 1. Those two may be lists.
        `details` are stored with the row.
        """
        low, median, high = np.quantile(seconds, [0.25, 0.5, 0.75]).tolist()
        timing = {
            "low": low,
            "high": high,
            "rounds": len(seconds),
            "timed_share": timed_share,
            "flops": flops,
            "details": details,
        }
        targets = {"speedup_at_least": speedup_at_least, "peak_share_at_least": peak_share_at_least}
        self._add(what, data, who, median, "s", at_most=at_most, **timing, **targets)
        return median

    def report(self, what, value, unit, *, data=None, who=OURS, at_most=None, at_least=None):
        """Adds any other figure: "GB", "x", "requests/s"."""
        self._add(what, data, who, float(value), unit, at_most=at_most, at_least=at_least)

    def median(self, what, *, data=None, who=OURS):
        """An earlier case's figure, or None if it did not run."""
        key = (what, _name(data), who)
        return next(
            (row["value"] for row in self.rows if (row["what"], row["data"], row["who"]) == key), None
        )

    def _add(self, what, data, who, value, unit, **more):
        row = {
            "topic": self.topic,
            "what": what,
            "data": _name(data),
            "who": who,
            "value": value,
            "unit": unit,
        }
        self.rows.append(row | {name: fact for name, fact in more.items() if fact is not None})


def _name(data):
    return getattr(data, "name", data) or ""
