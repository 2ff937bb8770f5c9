"""Recommendations over HTTP: POST /recommend and GET /health."""

import asyncio
import json
import signal
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import InputError, check_choice, require

if TYPE_CHECKING:
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import Response

    from ..recommender import Recommender

MAX_BODY_BYTES = 1 << 20
MAX_HISTORY = 10_000
MAX_K = 1_000
BODY_SECONDS = 10
SHUTDOWN_SECONDS = 5

_FIELDS = ("history", "k", "exclude_seen", "allow", "deny")
_EXAMPLE = '{"history": ["item", "item"], "k": 10}'


def create_app(model: "Recommender") -> "Starlette":
    """An ASGI application, for any server. Every answer is JSON; a refusal is {"error": "why"}."""
    require("starlette", "serve")
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect
    from starlette.responses import Response
    from starlette.routing import Route

    def answer(content: Any, status: int = 200, headers: Any = None) -> "Response":
        return Response(json.dumps(content, allow_nan=False), status, headers, "application/json")

    async def read_body(request: "Request") -> bytearray:
        too_large = HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
        declared, body = request.headers.get("content-length", ""), bytearray()
        if declared.isdecimal() and float(declared) > MAX_BODY_BYTES:
            raise too_large
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        return body

    async def recommend(request: "Request") -> "Response":
        arguments = _arguments(await read_body(request))
        # On the event loop: handing a call to a thread would take longer than the call.
        return answer(model.recommend(**arguments, warn=False).to_dict())

    async def health(_: "Request") -> "Response":
        limits = {"body_bytes": MAX_BODY_BYTES, "history": MAX_HISTORY, "k": MAX_K}
        return answer({"status": "ok", "items": len(model.items), "limits": limits})

    async def refuse(_: "Request", error: Exception) -> "Response":
        if isinstance(error, HTTPException):
            hint = ": use POST /recommend or GET /health" * (error.status_code in (404, 405))
            return answer({"error": error.detail + hint}, error.status_code, error.headers)
        if isinstance(error, InputError):
            return answer({"error": str(error)}, 400)
        return answer({"error": "internal error: see the server's log"}, 500)

    return Starlette(
        routes=[Route("/recommend", recommend, methods=["POST"]), Route("/health", health)],
        exception_handlers=dict.fromkeys((HTTPException, InputError, Exception), refuse),
    )


def serve(model: "Recommender", host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Serves until SIGINT or SIGTERM, then finishes the requests under way. `on_ready` is given the URL."""
    from ..ops.cpu.search import SKETCH_FROM_CALL

    uvicorn = require("uvicorn", "serve")
    config = uvicorn.Config(
        create_app(model),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    for _ in range(SKETCH_FROM_CALL):  # builds the look-up tables and the sketch before anyone waits
        model.recommend(model.items.texts([1]), 1, warn=False)

    def stop(*_: Any) -> None:
        server.should_exit = True

    # uvicorn raises the signal again after it has shut down, which would otherwise kill the process.
    stoppers = (
        (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    )
    previous = {number: signal.signal(number, stop) for number in stoppers}
    try:
        with _listen(host, port) as listener:
            address, port = listener.getsockname()[:2]
            on_ready(f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")
            server.run([listener])
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family)  # type: ignore[arg-type]
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(
            f"cannot listen on {host}:{port} ({cause}): pick another --port or --host"
        ) from error
    # Connections inherit this. Without it, an answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _arguments(body: bytearray) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not JSON ({error}); send {_EXAMPLE}") from None
    if not isinstance(fields, dict):
        raise InputError(f"the body must be a JSON object, such as {_EXAMPLE}")
    for name in fields:
        check_choice("field", name[:40], _FIELDS)
    fields = {name: value for name, value in fields.items() if value is not None}
    if "history" not in fields:
        raise InputError(f"the body has no history; send {_EXAMPLE}")
    for name in ("history", "allow", "deny"):
        ids = fields.get(name, [])
        if type(ids) is not list or not set(map(type, ids)) <= {str, int}:
            raise InputError(f"{name} must be a list of item ids, each a string or a whole number")
    if len(fields["history"]) > MAX_HISTORY:
        raise InputError(
            f"history has {len(fields['history']):,} items: send the last {MAX_HISTORY:,} at most"
        )
    if type(fields.setdefault("k", 10)) is not int or not 1 <= fields["k"] <= MAX_K:
        raise InputError(f"k must be a whole number from 1 to {MAX_K:,}")
    if type(fields.get("exclude_seen", True)) is not bool:
        raise InputError("exclude_seen must be true or false")
    return fields
