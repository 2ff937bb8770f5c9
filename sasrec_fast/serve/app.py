"""The routes. Each parses a request, calls one model, and prints."""

import asyncio
import base64
import hashlib
import hmac
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers, QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import HTMLResponse, Response
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from ..errors import InputError
from . import messages, openapi
from .messages import MAX_BATCH, MAX_BATCH_BYTES, MAX_BODY_BYTES, MAX_HISTORY, MAX_K, decode, encode
from .records import Metrics, RequestLog, Tally, ids_in
from .workers import OverloadedError, Workers

if TYPE_CHECKING:
    from ..recommender import LiveModel, Recommendations, Recommender

BODY_SECONDS = 10
_MATCHES = 20
_RETRY = {"retry-after": "1"}
_HINT = "use POST /recommend, or see GET /openapi.json for the other routes"


class _Call(NamedTuple):
    scope: Scope
    body: bytearray
    model: "Recommender"  # taken once, so that no answer mixes two
    tally: Tally

    def shown(self, ids: int, found: "Recommendations") -> dict[str, Any]:
        self.tally.count(ids, found)
        return found.to_dict() | {"model": self.tally.model}


class _Route(NamedTuple):
    handler: Callable[[_Call], Awaitable[Any]]
    methods: tuple[str, ...] = ("POST",)
    public: bool = False
    body_bytes: int = MAX_BODY_BYTES


def create_app(
    model: "Recommender | LiveModel",
    *,
    key: str | None = None,
    workers: int = 1,
    log: RequestLog | None = None,
) -> "Application":
    """An ASGI application, for any server. With `key`, the routes that tell of the catalogue need it."""
    return Application(model, key, Workers(workers), log)


class Application:
    """It finds its routes itself, which spares each request Starlette's layers of middleware."""

    def __init__(
        self, source: "Recommender | LiveModel", key: str | None, workers: Workers, log: RequestLog | None
    ) -> None:
        self._source, self._key, self._workers, self._log = source, key, workers, log
        self._metrics, get = Metrics(), ("GET", "HEAD")
        self.paths = {
            "/recommend": _Route(self.recommend),
            "/recommend/batch": _Route(self.batch, body_bytes=MAX_BATCH_BYTES),
            "/similar": _Route(self.similar),
            "/rank": _Route(self.rank),
            "/items": _Route(self.items, get),
            "/metrics": _Route(self.metrics, get),
            "/health": _Route(self.health, get, public=True),
            "/openapi.json": _Route(self.document, get, public=True),
            "/": _Route(self.page, get, public=True),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await Router()(scope, receive, send)  # which answers a lifespan, and closes a WebSocket
        path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/") or "/"
        start, tally = (
            time.perf_counter(),
            Tally(path if path in self.paths else "other", self._model.version),
        )
        try:
            response = await self._respond(scope, receive, tally)
        except HTTPException as error:
            response = _json({"error": error.detail}, error.status_code, error.headers)
        except InputError as error:
            response = _json({"error": str(error)}, 400)
        except OverloadedError:
            response = _json({"error": "the server is overloaded: try again shortly"}, 503, _RETRY)
        except asyncio.CancelledError:  # uvicorn would answer with a bare 500, and print a traceback
            response = _json({"error": "the server is stopping: try again"}, 503, _RETRY)
        except Exception:
            self._record(tally, start)
            await _json({"error": "internal error: see the server's log"}, 500)(scope, receive, send)
            raise
        tally.status = response.status_code
        self._record(tally, start)
        await response(scope, receive, send)

    async def _respond(self, scope: Scope, receive: Receive, tally: Tally) -> Response:
        if (route := self.paths.get(tally.route)) is None:
            raise HTTPException(404, f"Not Found: {_HINT}")
        if scope["method"] not in route.methods:
            raise HTTPException(405, f"Method Not Allowed: {_HINT}", {"allow": ", ".join(route.methods)})
        # Before the key, so that a refusal leaves the connection ready for another request.
        body = await _read_body(scope, receive, route.body_bytes)
        if not (route.public or self._has_key(scope)):
            remedy = "send the server's key in the header Authorization: Bearer KEY"
            raise HTTPException(401, remedy, {"www-authenticate": "Bearer"})
        model = self._model
        tally.model = model.version
        result = await route.handler(_Call(scope, body, model, tally))
        return result if isinstance(result, Response) else _json(result)

    async def recommend(self, call: _Call) -> Any:
        arguments = decode(call.body, messages.Explained).arguments()
        explain = arguments.pop("explain", False)
        found = await self._workers.recommend(call.model, arguments)
        if isinstance(found, InputError):
            raise found
        answer = call.shown(ids_in(arguments), found)
        if explain:
            history, given = (
                arguments.get("history", ()),
                {n: arguments.get(n) for n in ("user", "times", "events")},
            )
            why = await self._workers.call(partial(call.model.explain, history, found.items, **given))
            for entry, explanation in zip(answer["items"], why, strict=True):
                entry["reasons"] = explanation.reasons
        return answer

    async def batch(self, call: _Call) -> Any:
        lists = await self._workers.share(partial(_lists_for, call.model), messages.split_batch(call.body))
        answers = [
            {"error": str(found)} if isinstance(found, InputError) else call.shown(ids, found)
            for ids, found in lists
        ]
        return {"answers": answers, "model": call.tally.model}

    async def similar(self, call: _Call) -> Any:
        arguments = decode(call.body, messages.Similar).arguments()
        return call.shown(
            ids_in(arguments), await self._workers.call(partial(call.model.similar, **arguments, warn=False))
        )

    async def rank(self, call: _Call) -> Any:
        arguments = {"history": ()} | decode(call.body, messages.Rank).arguments()
        return call.shown(
            ids_in(arguments), await self._workers.call(partial(call.model.rank, **arguments, warn=False))
        )

    async def items(self, call: _Call) -> Any:
        text, titles = QueryParams(call.scope["query_string"]).get("q", ""), call.model.titles
        found = await self._workers.call(partial(call.model.find_items, text, _MATCHES))
        entries = [{"item": item} | ({"title": titles[item]} if item in titles else {}) for item in found]
        return {"items": entries, "model": call.tally.model}

    async def health(self, call: _Call) -> Any:
        limits = {"body_bytes": MAX_BODY_BYTES, "history": MAX_HISTORY, "k": MAX_K}
        limits |= {"batch": MAX_BATCH, "batch_bytes": MAX_BATCH_BYTES}
        answer = {"status": "ok", "model": call.tally.model, "items": len(call.model.items), "limits": limits}
        if not (problems := self._problems):
            return answer
        if not self._has_key(call.scope):  # a message may quote a line of the log
            problems = dict.fromkeys(problems, "send the key to see why")
        return answer | {"status": "stale", "problems": problems}

    async def metrics(self, call: _Call) -> Response:
        age = getattr(self._source, "age", math.nan)
        text = self._metrics.text(call.tally.model, age, len(self._problems), self._workers.waiting)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def document(self, _: _Call) -> Any:
        return openapi.document(needs_key=bool(self._key))

    async def page(self, _: _Call) -> Response:
        """The browser is told to run the page's own script and style, and to load nothing else."""
        html = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
        for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
            policy.append(
                f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
            )
        return HTMLResponse(html, headers={"content-security-policy": "; ".join(policy)})

    @property
    def _model(self) -> Any:
        return getattr(self._source, "current", self._source)

    @property
    def _problems(self) -> dict[str, str]:
        return getattr(self._source, "problems", {})

    def _has_key(self, scope: Scope) -> bool:
        if not self._key:
            return True
        headers = Headers(scope=scope)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        given = given.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        return hmac.compare_digest(given.encode("latin-1"), self._key.encode(errors="surrogateescape"))

    def _record(self, tally: Tally, start: float) -> None:
        seconds = time.perf_counter() - start
        self._metrics.add(tally, seconds)
        if self._log:
            self._log.add(tally, seconds)


def _lists_for(model: "Recommender", bodies: list[bytes]) -> list[tuple[int, Any]]:
    """For each request of a batch, its number of ids, and its list or its error."""
    read: list[int | InputError] = []

    def requests() -> Iterator[dict[str, Any]]:
        for body in bodies:
            try:
                arguments = decode(body, messages.Recommend).arguments()
            except InputError as error:
                read.append(error)
            else:
                read.append(ids_in(arguments))
                yield arguments

    found = iter(model.recommend_batch(requests(), warn=False))
    return [(0, each) if isinstance(each, InputError) else (each, next(found)) for each in read]


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(encode(content), status, headers, "application/json")


async def _read_body(scope: Scope, receive: Receive, limit: int) -> bytearray:
    declared, body = dict(scope["headers"]).get(b"content-length", b""), bytearray()
    too_large = declared.isdigit() and float(declared) > limit
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while not too_large:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message.get("body", b"")
                too_large = len(body) > limit
                if not (too_large or message.get("more_body")):
                    return body
    except (TimeoutError, ClientDisconnect):
        late = f"the body did not arrive within {BODY_SECONDS} seconds"
        raise HTTPException(408, late, {"connection": "close"}) from None
    raise HTTPException(413, f"the body is over the limit of {limit:,} bytes")
