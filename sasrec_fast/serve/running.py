"""The server's process: its signals, and the thread that watches its files."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import uvicorn

from .app import create_app
from .connections import Connection
from .records import RequestLog

if TYPE_CHECKING:
    from ..recommender import LiveModel

SHUTDOWN_SECONDS = 5
WATCH_SECONDS = 0.5
_STDOUT = 1


def serve(
    model: "LiveModel",
    listener: socket.socket,
    on_ready: Callable[[], None],
    *,
    key: str | None,
    workers: int,
    keep_alive: int,
) -> None:
    """Serves until SIGINT or SIGTERM, then finishes the requests under way. SIGHUP rereads every file."""
    log = RequestLog(_STDOUT)
    config = uvicorn.Config(
        create_app(model, key=key, workers=workers, log=log),
        http=Connection,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=keep_alive,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)

    def stop() -> None:
        server.should_exit = True

    # uvicorn raises a signal again after it has shut down, which would otherwise kill the process.
    with _watching(model) as reread, handling(SIGINT=stop, SIGTERM=stop, SIGHUP=reread), log.writing():
        on_ready()
        server.run([listener])


@contextmanager
def handling(**actions: Callable[[], None]) -> Iterator[None]:
    """By the signals' names. Windows lacks some, and only the main thread gets any."""
    is_main = threading.current_thread() is threading.main_thread()
    wanted: Mapping[int, Any] = {
        getattr(signal, name): lambda *_, action=action: action()
        for name, action in actions.items()
        if is_main and hasattr(signal, name)
    }
    previous = {number: signal.signal(number, handler) for number, handler in wanted.items()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _watching(model: "LiveModel") -> Iterator[Callable[[], None]]:
    orders: SimpleQueue[str] = SimpleQueue()  # unlike an Event, safe to use in a signal's handler

    def watch() -> None:
        while True:
            try:
                if orders.get(timeout=WATCH_SECONDS) == "stop":
                    return
                model.refresh(force=True)
            except Empty:
                model.refresh()

    (thread := threading.Thread(target=watch, name="watcher", daemon=True)).start()
    try:
        yield lambda: orders.put("reread")
    finally:
        orders.put("stop")
        thread.join(SHUTDOWN_SECONDS)
