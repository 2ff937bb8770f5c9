"""Flags that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..data.read import check_outside
from ..data.text import decoded
from ..errors import InputError
from ..spec.config import BACKENDS
from ..spec.settings import TEST_SAMPLINGS

if TYPE_CHECKING:
    from ..recommender import Recommender

Command = Callable[..., Any]


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _set_threads(context: click.Context, option: click.Parameter, threads: int | None) -> None:
    if threads is not None:
        from ..ops.threads import set_threads

        set_threads(threads)


threads_option = click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    callback=_set_threads,
    expose_value=False,
    metavar="N",
    help="CPU threads.  [default: one a core, within a container's quota]",
)
backend_option = click.option(
    "--backend", type=click.Choice(BACKENDS), help="The kernels to run.  [default: auto]"
)
device_option = click.option(
    "--device",
    metavar="NAME",
    help="cpu, cuda, cuda:N, or auto for a GPU if there is one.  [default: auto for train, else cpu]",
)
machine_options = together(backend_option, device_option, threads_option)
seen_option = click.option(
    "--exclude-seen/--keep-seen",
    "exclude_seen",
    default=None,
    help="Whether a history's own items are removed.  [default: removed, unless repeats are common]",
)
scoring_options = together(
    click.option(
        "--on",
        type=click.Choice(["test", "validation"]),
        default="test",
        show_default=True,
        help="Which held-out events to score.",
    ),
    click.option(
        "--negatives", type=int, default=100, show_default=True, help="How many the sampled protocol draws."
    ),
    click.option(
        "--sampling",
        type=click.Choice(TEST_SAMPLINGS),
        default="uniform",
        show_default=True,
        help="How the negatives are drawn.",
    ),
    click.option("--seed", type=int, default=0, show_default=True, help="Fixes the draw of negatives."),
    click.option(
        "--users", type=click.IntRange(1), metavar="N", help="Score a seeded sample.  [default: as train did]"
    ),
    seen_option,
)
items_option = click.option(
    "--items",
    "titles",
    metavar="FILE",
    help="Item ids with titles, categories and whether each is available.",
)
item_vectors_option = click.option(
    "--item-vectors",
    metavar="FILE",
    help="Your own vector for each item, to learn from in place of its text.",
)
encoding_option = click.option(
    "--encoding",
    metavar="NAME",
    help="The encoding of logs, items files and lists, such as cp1252.  [default: utf-8]",
)
k_option = click.option(
    "-k", type=click.IntRange(1), default=10, show_default=True, metavar="N", help="How many items."
)
user_option = click.option("--user", metavar="ID", help="Start from this user's events in --data.")
filter_options = together(
    click.option(
        "--category", multiple=True, metavar="NAME", help="Choose only in this category. May be repeated."
    ),
    click.option("--allow", multiple=True, metavar="ITEM", help="Choose only among these. May be repeated."),
    click.option("--deny", multiple=True, metavar="ITEM", help="Never choose these. May be repeated."),
    click.option("--allow-file", metavar="FILE", help="As --allow, one id a line."),
    click.option("--deny-file", metavar="FILE", help="As --deny, one id a line."),
    items_option,
)


def load_model(
    path: str, backend: str | None, device: str | None, titles: str | None = None, encoding: str | None = None
) -> "Recommender":
    from ..recommender import Recommender

    model = Recommender.load(path, backend=backend or "auto", device=device or "cpu")
    if titles is not None:
        model.update_items(titles, encoding=encoding)
    return model


def filters(flags: dict[str, Any], encoding: str | None) -> dict[str, Any]:
    """What `filter_options` were given, as the keywords of `Recommender`."""
    lists = {name: listed(flags[name], flags[f"{name}_file"], encoding) for name in ("allow", "deny")}
    return lists | {"categories": flags["category"]}


def listed(items: tuple[str, ...], file: str | None, encoding: str | None) -> list[str] | None:
    """The ids of a repeated flag and of its file; None if neither was given."""
    if file is None:
        return list(items) or None
    with open(file, "rb") as stream, decoded(stream, file, encoding) as text:
        return [*items, *filter(None, map(str.strip, text))]


def spare_inputs(out: str, inputs: dict[str, str | None], flag: str) -> None:
    """Refuses to write over any of these files, or into any of these folders."""
    target = Path(os.path.expanduser(out)).resolve()
    for what, name in inputs.items():
        if name and Path(os.path.expanduser(name)).resolve() == target and target.is_file():
            raise InputError(f"{out} is {what}, which would be replaced. Choose another {flag}")
        check_outside(name or None, out)
