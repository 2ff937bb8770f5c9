"""What requests and answers hold. The checks and the OpenAPI document both follow from these types."""

import json
import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from ..errors import InputError, check_choice

MAX_BODY_BYTES, MAX_BATCH_BYTES = 1 << 20, 8 << 20
MAX_HISTORY, MAX_K, MAX_BATCH = 10_000, 1_000, 1_000

# A description completes "The field must be", as refusals quote it.
_IDS = "a list of item ids, each a string or a whole number"
Id = Annotated[str | int, Meta(description="an id: a string or a whole number")]
IdList = Annotated[list[str | int], Meta(description=_IDS)]
History = Annotated[
    list[str | int], Meta(max_length=MAX_HISTORY, description=f"{_IDS}, {MAX_HISTORY:,} at most")
]
Count = Annotated[int, Meta(ge=1, le=MAX_K, description=f"a whole number from 1 to {MAX_K:,}")]
Flag = Annotated[bool, Meta(description="true or false")]
Names = Annotated[list[str], Meta(max_length=MAX_HISTORY, description="a list of names")]
Times = Annotated[
    list[float | str | None],
    Meta(max_length=MAX_HISTORY, description="a list with a time, or null, for each item of the history"),
]
Events = Annotated[
    list[str | float | None],
    Meta(max_length=MAX_HISTORY, description="a list with a type, or null, for each item of the history"),
]


class Filtered(Struct, kw_only=True, forbid_unknown_fields=True):
    allow: IdList | None = None
    deny: IdList | None = None
    categories: Names | None = None

    def arguments(self) -> dict[str, Any]:
        """For `Recommender`. A null is the same as no field."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}


class Personal(Filtered, kw_only=True):
    history: History | None = None
    user: Id | None = None
    times: Times | None = None
    events: Events | None = None

    def __post_init__(self) -> None:
        if self.history is None and self.user is None:
            raise ValueError('the request has no history and no user; send {"history": ["item", "item"]}')


class Recommend(Personal, kw_only=True):
    """What to show next. `history` is oldest first, and follows the events of `user` in the server's log."""

    k: Count | None = None
    exclude_seen: Flag | None = None


class Explained(Recommend, kw_only=True):
    """What to show next, and with `explain`, why."""

    explain: Flag | None = None


class Batch(Struct, forbid_unknown_fields=True):
    """Many lists at once, all from one model."""

    requests: Annotated[
        list[Recommend], Meta(max_length=MAX_BATCH, description=f"a list of {MAX_BATCH:,} requests at most")
    ]


class _UnreadBatch(Struct, forbid_unknown_fields=True):
    requests: Annotated[list[msgspec.Raw], Meta(max_length=MAX_BATCH)]


class Similar(Filtered, kw_only=True):
    """For one item's page: the items most like it, or with `together`, those that were also bought."""

    item: Id
    k: Count | None = None
    together: Flag | None = None


class Rank(Personal, kw_only=True):
    """A given list, such as a search's results, in the order that suits a history."""

    candidates: History


class Item(Struct, forbid_unknown_fields=True):
    item: str
    title: str = ""


class Scored(Item, kw_only=True):
    score: float
    reasons: list[str] = []


class Refusal(Struct, forbid_unknown_fields=True):
    error: str


class Answer(Struct, forbid_unknown_fields=True):
    """`unknown` has the ids that were skipped. `popular` says that the history had no known item."""

    items: list[Scored]
    unknown: list[str]
    popular: bool
    model: str
    unknown_user: bool = False
    unknown_events: list[str] = []


class Answers(Struct, forbid_unknown_fields=True):
    """In the order of the requests. Each is an Answer, or a Refusal of that request alone."""

    answers: list[dict[str, Any]]
    model: str


class Matches(Struct, forbid_unknown_fields=True):
    """The most popular items that have each word of `q` in their title or id."""

    items: list[Item]
    model: str


class Health(Struct, forbid_unknown_fields=True):
    """`status` is ok, or stale while a changed file cannot be used. `problems` then says why."""

    status: str
    model: str
    items: int
    limits: dict[str, int]
    problems: dict[str, str] = {}


Message = TypeVar("Message", bound=Struct)


def decode(body: bytes | bytearray, kind: type[Message]) -> Message:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        pass  # its parser also refuses the byte-order mark that PowerShell sends, and half a surrogate pair
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not JSON ({error})") from None
    if not isinstance(fields, dict):
        raise InputError('the body must be a JSON object, such as {"history": ["item", "item"], "k": 10}')
    try:
        return msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _in_plain_words(str(error), kind) from None


def split_batch(body: bytes | bytearray) -> list[bytes]:
    """Each request's own JSON. Decoding them one by one keeps their ids in the processor's cache."""
    try:
        return [*map(bytes, msgspec.json.decode(body, type=_UnreadBatch).requests)]
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return [encode(request.arguments()) for request in decode(body, Batch).requests]


def encode(content: Any) -> bytes:
    try:
        return msgspec.json.encode(content)
    except UnicodeEncodeError:  # half a surrogate pair, which only an escape can hold
        return json.dumps(content).encode()


def _in_plain_words(message: str, kind: type[Struct]) -> InputError:
    cause, _, place = message.partition(" - at `$.")
    inner, name = re.match(r"(requests\[\d+]\.?)?(\w*)", place).groups("")  # type: ignore[union-attr]
    fields = {field.name: field.type for field in msgspec.structs.fields(Recommend if inner else kind)}
    if stray := re.match("Object contains unknown field `(.*)`", cause, re.DOTALL):
        check_choice("field", stray[1][:40], fields)
    if name in fields:
        schema = msgspec.json.schema_components([fields[name]])[0][0]
        cause = (
            f"{name} must be {schema.get('anyOf', [schema])[0].get('description') or schema['description']}"
        )
    return InputError(f"{inner.rstrip('.')}: " * bool(inner) + cause[:200])
