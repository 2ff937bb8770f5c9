"""The paper's Table III: SASRec beside its rivals, under both protocols."""

from .lab import Lab
from .result import Dots, Figure, Result, Table
from .scores import differences, endings, protocol_notes, score, spread_column

MODELS = ("popularity", "markov", "gru4rec", "gru", "caser", "sasrec")
_METRICS = ("hr@10", "ndcg@10")


def run(lab: Lab) -> Result:
    jobs = [lab.job(model) for model in lab.options.chosen_models(MODELS)]
    groups, names = lab.train_seeds(jobs), [job.name for job in jobs]
    tables, panels, findings = [], [], []
    for protocol in ("sampled", "full"):
        hits, gains = ([score(runs, groups[-1], protocol, m) for runs in groups] for m in _METRICS)
        columns = {"model": "text", "HR@10": "metric", "HR ±": "metric", "NDCG@10": "metric"}
        columns |= {"NDCG ±": "metric", "against SASRec": "change", "difference ±": "metric"}
        columns |= {**spread_column(lab), "epoch kept": "text"}
        rows = [
            [name, h.mean, h.margin, g.mean, g.margin, g.change, g.change_margin, g.spread, endings(runs)]
            for name, h, g, runs in zip(names, hits, gains, groups, strict=True)
        ]
        title = f"{protocol.capitalize()} ranking"
        tables.append(Table(protocol, title, columns, rows))
        means, margins = [gain.mean for gain in gains], [gain.margin for gain in gains]
        panels.append(Dots(title, "test NDCG@10", names, means, margins, baseline=-1))
        if rivals := differences(names, gains):
            change, margin, name = best = rivals[-1]
            verdict = {-1: "ahead of", 0: "level with", 1: "behind"}[best.sign]
            findings.append(
                f"{title}: SASRec's NDCG@10 is {means[-1]:.4f}, {verdict} its best rival ({name}) "
                f"{'at a difference of' if verdict == 'level with' else 'by'} {abs(change):.4f} ± "
                f"{margin:.4f}."
            )
    figure = Figure("ndcg", "NDCG@10 by model", panels, "Bars are 95% intervals over users.")
    method = [
        *protocol_notes(lab),
        f"± is half a 95% interval over users, of the mean over {lab.options.seeds} seed(s). The difference "
        "is in NDCG@10, paired by user, and with several seeds its ± takes in their luck too. Seed spread "
        "is the standard deviation of NDCG@10 over seeds.",
        "The Markov chain is SASRec with no blocks, no positions and a separate output table: it sees only "
        "the last item.",
        "Caser and GRU4Rec+ have their authors' settings at SASRec's width. The whole-sequence GRU has "
        "SASRec's length, dropout and batches. No model was tuned for this data.",
    ]
    return Result("Quality: SASRec and its rivals", findings, [*tables, figure], method)
