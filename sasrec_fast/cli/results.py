"""Metrics and lists as tables."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from ..spec.settings import COUNTING_MODELS, PROTOCOLS
from .terminal import print_table

if TYPE_CHECKING:
    from ..recommender import Recommendations


def print_metrics(named: Mapping[str, dict[str, Any]], groups: Mapping[str, Any] | None = None) -> None:
    """Each value is an `Evaluation.to_dict()`. Every figure stands beside its protocol."""
    results = list(named.items())
    metrics = list(results[0][1].get("full") or results[0][1]["sampled"])
    rows = []
    for protocol in PROTOCOLS:
        for name, result in (*results, *(groups or {}).items()):
            if protocol in result and (protocol == "full" or not _is_baseline(name)):
                seen = "removed" if result["exclude_seen"] else "kept"
                figures = [f"{result[protocol][m]:.4f}" if m in result[protocol] else "" for m in metrics]
                rows.append([name, _rivals(protocol, result), seen, f"{result['users']:,}", *figures])
    header = ["", "ranked against", "seen items", "users", *map(str.upper, metrics)]
    print_table(header, rows, right=range(3, len(header)))
    for name, result in results:
        for remark in () if _is_baseline(name) else _remarks(result):
            click.echo(f"{name}: {remark}")


def print_seeds(report: dict[str, Any]) -> None:
    summary, on = report["seeds"], "test" if report["test"] else "validation"
    click.echo(
        f"The mean and standard deviation over {len(summary['seeds'])} seeds; the first one's model is kept:"
    )
    metrics = list(summary[on]["sampled"])
    rows = [
        [
            on,
            _rivals(protocol, report[on]),
            *("{mean:.4f} +/- {spread:.4f}".format(**found[m]) for m in metrics),
        ]
        for protocol, found in summary[on].items()
    ]
    print_table(["", "ranked against", *map(str.upper, metrics)], rows)


def _rivals(protocol: str, result: dict[str, Any]) -> str:
    drawn = "by popularity" if result.get("sampling") == "popularity" else "sampled"
    return "full catalogue" if protocol == "full" else f"{result['negatives']} {drawn}"


def _is_baseline(name: str) -> bool:
    return name.partition(",")[0] in COUNTING_MODELS


def _remarks(result: dict[str, Any]) -> Iterator[str]:
    if result["cases"] != result["users"]:
        yield f"means are over {result['cases']:,} targets"
    if result["unknown_targets"]:
        yield f"{result['unknown_targets']:,} targets are unknown to the model, so are misses"
    if result["exclude_seen"] and result["seen_targets"]:
        yield f"{result['seen_targets']:,} targets are seen items, so are misses"
    elif all("full" in result.get(kind, {}) for kind in ("repeated", "new")):
        repeated, new = (result[kind]["full"]["ndcg@10"] for kind in ("repeated", "new"))
        yield f"NDCG@10 is {repeated:.4f} for items that the user had before, and {new:.4f} for new ones"
    if all("full" in result.get(kind, {}) for kind in ("warm", "cold")):
        warm, cold = (result[kind]["full"]["ndcg@10"] for kind in ("warm", "cold"))
        yield (
            f"NDCG@10 is {warm:.4f} for items with training events, and {cold:.4f} for those with none "
            f"({result['cold']['cases']:,} cases)"
        )


def print_list(found: "Recommendations", score: str = "score") -> None:
    if found.popular:
        click.echo("Popular items, as the history has none that the model knows:")
    header = ["rank", "item", "share" if found.popular else score, "title"][: 3 + bool(found.titles)]
    rows = (
        [str(rank), item, f"{value:.4f}", found.titles.get(item, "")][: len(header)]
        for rank, (item, value) in enumerate(found, 1)
    )
    print_table(header, rows, right=(0, 2))
