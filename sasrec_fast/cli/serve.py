"""sasrec-fast serve"""

import click

from ..errors import require
from .options import encoding_option, items_option, load_model, machine_options
from .terminal import note


@click.command()
@click.argument("model")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free port."
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="0.0.0.0 lets other machines in, with no authentication.",
)
@items_option
@encoding_option
@machine_options
def command(
    model: str,
    port: int,
    host: str,
    titles: str | None,
    encoding: str | None,
    backend: str | None,
    device: str | None,
) -> None:
    """Answer POST /recommend {"history": [...], "k": 10} and GET /health, until Ctrl-C or SIGTERM."""
    for library in ("starlette", "uvicorn"):
        require(library, "serve")
    from ..serve.app import serve

    recommender = load_model(model, backend, device, titles, encoding)
    serve(recommender, host, port, lambda url: note(f"serving {model} on {url}"))
    note("stopped")
