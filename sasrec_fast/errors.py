"""The errors that a user can act on. The command line prints these without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class SASRecError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class InputError(SASRecError, ValueError):
    """A file, setting or argument cannot be used."""


class BackendError(SASRecError, RuntimeError):
    """A back end that was asked for by name cannot run."""


class MissingExtraError(SASRecError, ImportError):
    """An optional library is not installed."""


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuses a value outside `choices`, naming the nearest one."""
    choices = list(choices)
    if value not in choices:
        hint = suggestion(str(value), choices)
        raise InputError(f"unknown {what} {value!r}.{hint} Choose from: {', '.join(choices)}")


def suggestion(text: str, choices: list[str]) -> str:
    nearest = difflib.get_close_matches(text, choices, n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional library, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{module} is not installed. It comes with sasrec-fast's {extra} extra. "
            f'In a checkout, run: pip install -e ".[{extra}]"'
        ) from error
