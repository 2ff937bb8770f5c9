"""sasrec-fast recommend"""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from ..spec.settings import SASREC_MODELS
from .data_options import DataFlags, data_options
from .options import (
    filter_options,
    filters,
    k_option,
    load_model,
    machine_options,
    seen_option,
    spare_inputs,
    user_option,
)
from .results import print_list
from .terminal import json_option, note, print_json, print_table, printable

if TYPE_CHECKING:
    from ..recommender import Recommender


@click.command("recommend")
@click.argument("model")
@click.argument("history", nargs=-1, metavar="[ITEM]...")
@click.option("--data", metavar="DATA", help="Recommend for every user in this log, or for --user.")
@user_option
@click.option("--out", metavar="FILE", help="Write user, rank, item and score to a .csv or .parquet file.")
@click.option("--explain", is_flag=True, help="Show each score's parts, and the past items attended to most.")
@k_option
@filter_options
@seen_option
@json_option
@machine_options
@data_options(split=False)
def command(
    model: str,
    history: tuple[str, ...],
    data: str | None,
    user: str | None,
    out: str | None,
    explain: bool,
    as_json: bool,
    data_flags: DataFlags,
    **flags: Any,
) -> None:
    """Recommend what follows a history of ITEMs, oldest first. With none, list popular items."""
    if data is not None and user is None and (history or explain):
        raise click.UsageError(
            "--data alone recommends for whole logs, so it takes no ITEMs and no --explain"
        )
    if data is None and data_flags.given.keys() - {"encoding"}:
        raise click.UsageError("the flags for reading a log need --data")
    if out is not None:
        lists = {"the allow list": flags["allow_file"], "the deny list": flags["deny_file"]}
        spare_inputs(out, {"the log itself": data, "the items file": flags["titles"], **lists}, "--out")
    encoding = data_flags.given.get("encoding")
    recommender = load_model(model, flags["backend"], flags["device"], flags["titles"], encoding)
    choice = {"k": flags["k"], "exclude_seen": flags["exclude_seen"], **filters(flags, encoding)}
    if data is not None and user is None:
        _for_everyone(recommender, data, out, as_json, choice | data_flags.given)
        return
    if data is not None:
        recommender.use_log(data, **data_flags.given)
    elif user is None and len(history) == 1 and recommender.was_trained_on(history[0]):
        note(f"{history[0]} is taken as an item. For the user with this id, pass --user ID --data LOG")
    found = recommender.recommend(history, user=user, **choice)
    known = [item for item in history if item not in found.unknown]
    explained = recommender.explain(known, found.items, user=user) if explain else []
    known = known if user is None else recommender.history_of(user) + known
    attended = (
        _attended(recommender, known) if explain and recommender.settings.model in SASREC_MODELS else []
    )
    if out is not None:
        found.write(out)
    if as_json:
        why = {"explanations": [asdict(each) for each in explained], "attention": attended}
        print_json(found.to_dict() | (why if explain else {}))
        return
    print_list(found)
    if explained and known:
        click.echo("\nEach score is the sum of these parts:")
        parts = [name.replace("_", " ") for name in explained[0].parts]
        table = [
            [each.item, *(f"{part:+z.4f}" for part in each.parts.values()), "; ".join(each.reasons)]
            for each in explained
        ]
        print_table(["item", *parts, "why"], table, right=range(1, 1 + len(parts)))
    if attended:
        click.echo("\nAttended to most, as the mean over blocks and heads:")
        rows = [
            [str(row["steps_back"]), row["item"], f"{row['weight']:.1%}", row.get("title", "")]
            for row in attended
        ]
        print_table(["steps back", "item", "weight", "title" * bool(recommender.titles)], rows, right=(0, 2))


def _attended(recommender: "Recommender", history: list[str]) -> list[dict[str, Any]]:
    attention, titles = recommender.attention(history), recommender.titles
    if not recommender.settings.blocks:
        note("this model has no attention blocks: it looks at the last item alone")
    return [
        {
            "item": (item := attention.items[place]),
            "steps_back": len(attention.items) - 1 - place,
            "weight": weight,
        }
        | ({"title": titles[item]} if item in titles else {})
        for place, weight in attention.strongest()
    ]


def _for_everyone(
    recommender: "Recommender", data: str, out: str | None, as_json: bool, choice: dict[str, Any]
) -> None:
    lists = recommender.recommend_all(data, **choice)
    if out is not None:
        lists.write(out)
        note(f"wrote lists for {len(lists):,} users to {out}")
        if as_json:
            print_json({"users": len(lists), "out": out})
    elif as_json:
        print_json({"users": [{"user": user} | found.to_dict() for user, found in lists]})
    else:
        sys.stdout.writelines(lists.csv(printable if sys.stdout.isatty() else str))
