"""Recommendations over HTTP."""

from ..errors import require

for _library in ("starlette", "msgspec", "prometheus_client"):
    require(_library, "serve")

from .app import create_app  # noqa: E402

__all__ = ["create_app"]
