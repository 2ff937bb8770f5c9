"""Checks of the types and ranges of settings."""

import math
import numbers
from collections.abc import Callable, Container, Mapping
from dataclasses import fields
from typing import Any, get_args

from ..errors import InputError

# Rows of both item tables share one 32-bit index space.
LARGEST_SIZE = 2**30 - 1

# For each field, the values that some code implements, or None for all.
Implemented = Mapping[str, Container[Any] | None]

_KINDS: dict[Any, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}


class Code(str):
    """A setting that is a user's class or function. Only its name is stored, and no name is ever imported."""

    call: Callable[..., Any]

    @classmethod
    def of(cls, call: Any) -> "Code":
        if not callable(call):
            raise InputError(f"a block or a loss of your own is a class or a function, not {call!r}")
        named = getattr(call, "func", call)  # inside a functools.partial
        code = cls(getattr(named, "__name__", type(named).__name__))
        code.call = call
        return code


def checked(name: str, value: Any, kind: Any) -> Any:
    """The value as a plain bool, int, float or str, or None where `kind` allows that."""
    plain, *optional = get_args(kind) or (kind,)
    if value is None and optional:
        return None
    accepted, words = _KINDS[plain]
    if not isinstance(value, accepted) or (isinstance(value, bool) and plain is not bool):
        raise InputError(f"{name} must be {words}, not {value!r}")
    return value if isinstance(value, Code) else plain(value)  # numpy's numbers do not go into JSON


def positive(name: str, value: int) -> int:
    if (value if type(value) is int else checked(name, value, int)) < 1:
        raise InputError(f"{name} must be at least 1, not {value}")
    return int(value)


def check_types(values: Any) -> None:
    """Puts each field of a frozen dataclass through `checked`, but for collections."""
    for field in fields(values):
        if field.type in _KINDS or type(None) in get_args(field.type):
            value = checked(field.name, getattr(values, field.name), field.type)
            object.__setattr__(values, field.name, value)


def check_between(values: Any, *names: str, least: int = 0, most: int = LARGEST_SIZE) -> None:
    for name in names:
        if (value := getattr(values, name)) is not None and not least <= value <= most:
            raise InputError(f"{name} must be between {least} and {most:,}, not {value}")


def check_real(values: Any, *names: str, positive: bool = False, below: float = math.inf) -> None:
    for name in names:
        value = getattr(values, name)
        if value is not None and (not 0 <= value < below or (positive and value == 0)):
            limits = ("above 0" if positive else "at least 0") + (f" and below {below}" * (below < math.inf))
            raise InputError(f"{name} must be a number {limits}, not {value!r}")


def first_lacking(implemented: Implemented, *dataclasses: Any) -> str | None:
    """As name=value. A field that is not listed must be off: 0, False, None or empty."""
    for values in dataclasses:
        for name in values.__dataclass_fields__:  # PyTorch 2.11 cannot compile `vars`
            value, allowed = getattr(values, name), implemented.get(name, (None, 0, "", ()))
            if allowed is not None and value not in allowed:
                return f"{name}={value!r}"
    return None
