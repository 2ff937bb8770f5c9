"""sasrec-fast demo"""

from typing import Any

import click

from ..errors import InputError
from .options import machine_options
from .results import print_list, print_metrics
from .terminal import json_option, note, print_json

_HISTORIES = (["laptop", "mouse", "printer"], ["tent", "sleeping-bag", "espresso-machine", "coffee-grinder"])
_SETTINGS: dict[str, Any] = {
    "dim": 32,
    "max_len": 20,
    "dropout": 0.1,
    "scores": "dot",
    "loss": "softmax",
    "batch_size": 64,
    "lr": 0.01,
}


@click.command("demo")
@click.option("--out", metavar="MODEL", help="Also save the model, to try other commands on.")
@json_option
@machine_options
def command(out: str | None, as_json: bool, backend: str | None, device: str | None) -> None:
    """Train on a generated shop log, compare the model with simple rules, and recommend."""
    from ..data import leave_one_out, shop_log
    from ..recommender import Recommender, WorseModelError
    from .progress import ProgressDisplay

    log = shop_log()
    note(
        f"A generated shop log (no real customers): {log.histories.events:,} purchases of "
        f"{len(log.items)} items by {len(log.users):,} users."
    )
    split = leave_one_out(log)
    model = Recommender(
        **_SETTINGS, epochs=8, eval_every=2, backend=backend or "auto", device=device or "cpu"
    )
    try:
        with ProgressDisplay(brief=True) as display:
            model.fit(split, out=out, callbacks=[display])
    except WorseModelError:  # whose advice is for `train`
        raise InputError(f"{out} holds another model, which is left alone. Choose another --out") from None
    report = model.report
    lists = [model.recommend(history, k=5) for history in _HISTORIES]
    if as_json:
        examples = [{"history": h} | found.to_dict() for h, found in zip(_HISTORIES, lists, strict=True)]
        print_json(report | {"generated": True, "recommendations": examples})
        return
    click.echo(
        f"\nTrained {report['epochs']} epochs in {report['train_seconds']:.1f} s on the {report['backend']} "
        "back end. Predicting each user's last purchase in the generated log:\n"
    )
    print_metrics({"SASRec": report["test"], **report["baselines"]})
    for history, found in zip(_HISTORIES, lists, strict=True):
        click.echo(f"\nAfter {', '.join(history)}:")
        print_list(found)
    click.echo("\nOn your own log: sasrec-fast train events.csv --out model")
