"""Metrics and lists as tables."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from ..spec.settings import PROTOCOLS
from .terminal import print_table

if TYPE_CHECKING:
    from ..recommender import Recommendations


def print_metrics(named: Mapping[str, dict[str, Any]]) -> None:
    """Each value is an `Evaluation.to_dict()`. Every figure stands beside its protocol."""
    rows, metrics = [], []
    for protocol in PROTOCOLS:
        for name, result in named.items():
            if protocol in result:
                against = "full catalogue" if protocol == "full" else f"{result['negatives']} sampled"
                seen = "removed" if result["exclude_seen"] else "kept"
                metrics = [metric.upper() for metric in result[protocol]]
                figures = [f"{value:.4f}" for value in result[protocol].values()]
                rows.append([name, against, seen, f"{result['users']:,}", *figures])
    print_table(
        ["", "ranked against", "seen items", "users", *metrics], rows, right=range(3, 4 + len(metrics))
    )
    for name, result in named.items():
        if result["cases"] != result["users"]:
            click.echo(f"{name}: means are over {result['cases']:,} targets")
        if result["unknown_targets"]:
            click.echo(
                f"{name}: {result['unknown_targets']:,} targets are unknown to the model, so are misses"
            )
        if result["exclude_seen"] and result["seen_targets"] and "popularity" not in name:
            click.echo(f"{name}: {result['seen_targets']:,} targets are seen items, so are misses")


def print_list(found: "Recommendations", score: str = "score") -> None:
    if found.popular:
        click.echo("Popular items, as the history has none that the model knows:")
    header = ["rank", "item", "share" if found.popular else score, "title"][: 3 + bool(found.titles)]
    rows = (
        [str(rank), item, f"{value:.4f}", found.titles.get(item, "")][: len(header)]
        for rank, (item, value) in enumerate(found, 1)
    )
    print_table(header, rows, right=(0, 2))
