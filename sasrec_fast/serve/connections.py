"""The listening socket, and limits on a connection that has not finished its headers."""

import asyncio
import ipaddress
import socket
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..errors import InputError

HEADER_SECONDS, MAX_HEADER_BYTES = 10, 1 << 16
KEY_SETTING = "SASREC_FAST_API_KEY"


def bound(host: str, port: int, may_be_public: bool) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(
                f"other machines could reach {host}, and ask for any customer's list. Set {KEY_SETTING} "
                "to a secret, or pass --no-key if something else keeps them out"
            )
        listener = socket.create_server(address, family=family, backlog=2048)  # type: ignore[arg-type]
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(
            f"cannot listen on {host}:{port} ({cause}): pick another --port or --host"
        ) from error
    # Connections inherit this. Without it, an answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


class Connection(HttpToolsProtocol):
    """uvicorn times only the silence after an answer, and with this parser takes headers of any size."""

    _timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None  # None outside the headers

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer()

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > MAX_HEADER_BYTES:
            self.transport.close()
        elif self.cycle is None or self.cycle.response_complete:
            self._start_timer()

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._stop_timer()
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        self._timer = self._timer or self.loop.call_later(HEADER_SECONDS, self.transport.close)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
