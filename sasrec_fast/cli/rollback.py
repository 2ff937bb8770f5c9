"""sasrec-fast rollback"""

import click

from .terminal import note


@click.command("rollback")
@click.argument("model")
def command(model: str) -> None:
    """Bring back the model that `train` or `import` last replaced in MODEL. A second call undoes that."""
    from ..recommender import roll_back

    note(f"{model} now holds version {roll_back(model)}")
