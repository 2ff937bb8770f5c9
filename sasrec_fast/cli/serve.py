"""sasrec-fast serve"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import click

from ..errors import require
from .data_options import DataFlags, data_options
from .options import backend_option, device_option, items_option
from .terminal import note

_MOST_WORKERS = 4  # by default: beyond that, parsing and printing on one core set the pace


@click.command("serve")
@click.argument("model")
@click.option("--data", metavar="DATA", help="The log in which a request's user is looked up.")
@items_option
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free port."
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="0.0.0.0 lets other machines in, which needs a key in SASREC_FAST_API_KEY, or --no-key.",
)
@click.option("--no-key", is_flag=True, help="Listen beyond this machine although no key is set.")
@click.option(
    "--keep-alive",
    type=click.IntRange(1),
    default=75,
    show_default=True,
    metavar="SECONDS",
    help="How long an idle connection stays open. Make it longer than your proxy's.",
)
@click.option(
    "--workers",
    type=click.IntRange(1, 1024),
    metavar="N",
    help=f"How many lists or batches are worked out at once.  [default: one a core, up to {_MOST_WORKERS}]",
)
@click.option(
    "--threads", type=click.IntRange(1, 1024), default=1, metavar="N", help="For each worker.  [default: 1]"
)
@backend_option
@device_option
@data_options(split=False)
def command(
    model: str,
    data: str | None,
    titles: str | None,
    port: int,
    host: str,
    no_key: bool,
    keep_alive: int,
    workers: int | None,
    threads: int,
    backend: str | None,
    device: str | None,
    data_flags: DataFlags,
) -> None:
    """Answer requests over HTTP until Ctrl-C or SIGTERM, and reread MODEL and other files as they change.

    Open the address in a browser to try the model. Each request gets a line on stdout.
    """
    if data is None and data_flags.given.keys() - {"encoding"}:
        raise click.UsageError("the flags for reading a log need --data")
    for library in ("uvicorn", "httptools"):
        require(library, "serve")
    from ..serve.connections import KEY_SETTING, bound, url_of
    from ..serve.running import handling, serve

    key = os.environ.get(KEY_SETTING, "").strip() or None
    with bound(host, port, may_be_public=no_key or bool(key)) as listener, handling(SIGHUP=lambda: None):
        with _uncollected():
            import torch

            from ..ops.threads import set_threads
            from ..recommender import LiveModel

        workers = workers or max(1, min(_MOST_WORKERS, torch.get_num_threads() // threads))
        set_threads(threads)
        machine = {"backend": backend or "auto", "device": device or "cpu"}
        live = LiveModel(model, data=data, items=titles, **machine, **data_flags.given)
        ready = f"serving {model} on {url_of(listener)}"
        serve(live, listener, lambda: note(ready), key=key, workers=workers, keep_alive=keep_alive)
    gc.unfreeze()  # or the kernels' objects are never freed, and say so
    note("stopped")


@contextmanager
def _uncollected() -> Iterator[None]:
    """The garbage collector would search torch's modules again and again, at the start and under load."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
