"""The OpenAPI document."""

from typing import Any

import msgspec

from ..version import __version__
from . import messages

_POSTS = {
    "/recommend": (messages.Explained, messages.Answer),
    "/recommend/batch": (messages.Batch, messages.Answers),
    "/similar": (messages.Similar, messages.Answer),
    "/rank": (messages.Rank, messages.Answer),
}
_GETS = {"/items": messages.Matches, "/health": messages.Health}


def document(needs_key: bool) -> dict[str, Any]:
    kinds: list[type] = [
        messages.Refusal,
        *_GETS.values(),
        *(kind for pair in _POSTS.values() for kind in pair),
    ]
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")

    def content(kind: type) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": references[kinds.index(kind)]}}}

    def responses(kind: type) -> dict[str, Any]:
        refusal = {"description": "A refusal", **content(messages.Refusal)}
        return {"responses": {"200": {"description": "The answer", **content(kind)}, "default": refusal}}

    paths: dict[str, Any] = {}
    for path, (asked, answer) in _POSTS.items():
        body = {"required": True, **content(asked)}
        paths[path] = {"post": {"summary": asked.__doc__, "requestBody": body, **responses(answer)}}
    for path, given in _GETS.items():
        paths[path] = {"get": {"summary": given.__doc__, **responses(given)}}
    paths["/items"]["get"]["parameters"] = [{"name": "q", "in": "query", "schema": {"type": "string"}}]
    paths["/health"]["get"]["security"] = []
    paths["/metrics"] = {
        "get": {"responses": {"200": {"description": "Metrics in Prometheus's text format"}}}
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "sasrec-fast", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] * needs_key,
    }
