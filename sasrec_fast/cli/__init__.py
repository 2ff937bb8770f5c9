"""The command line. Each command is `command` in its own file, loaded when it is called."""

import difflib
import importlib
import os
import sys
import warnings
from typing import Any, NoReturn

import click

from ..errors import SASRecError
from ..version import __version__
from .terminal import logged_as_notes, note

_COMMANDS = {
    "demo": "Train on a generated shop log and recommend, with no download.",
    "doctor": "Show which back ends work here, and check them.",
    "inspect": "Show what a log holds, and how it was read.",
    "prepare": "Store a log in a compact form that every command takes as DATA.",
    "train": "Train a model on a log.",
    "add-items": "Add new items to a model from their descriptions, with no training.",
    "evaluate": "Score a model on a log's held-out events.",
    "compare": "Test whether two models differ by more than chance.",
    "recommend": "Recommend for one history, or for every user in a log.",
    "similar": "List the items nearest to an item.",
    "rank": "Put a given list of items in the order that suits a history.",
    "rollback": "Bring back the model that train last replaced.",
    "import": "Convert another implementation's checkpoint.",
    "export": "Write a model as ONNX, or as vectors.",
    "serve": "Answer requests for recommendations over HTTP.",
    "study": "Run one of the paper's experiments, or a search over settings.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            module = "import_" if cmd_name == "import" else cmd_name.replace("-", "_")
            return importlib.import_module(f".{module}", __name__).command
        if ctx.resilient_parsing:
            return None
        nearest = difflib.get_close_matches(cmd_name, _COMMANDS, n=1)
        ctx.fail(f"No such command {cmd_name!r}." + (f" Did you mean {nearest[0]!r}?" if nearest else ""))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings(), logged_as_notes():
                warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
                result = super().invoke(ctx)
            sys.stdout.flush()
            return result
        except BrokenPipeError:
            # Python flushes stdout once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except KeyboardInterrupt as interrupt:
            _stop("interrupted", interrupt, status=130)
        except SASRecError as error:
            _stop(f"error: {error}", error)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error
            _stop(f"error: {cause}", error)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError):
                from ..training.capacity import is_out_of_memory

                if not is_out_of_memory(error):
                    raise
            remedy = "Lower --batch-size, --max-len or --dim, or `prepare` the log first."
            _stop(f"error: out of memory. {remedy}", error)


def _stop(message: str, error: BaseException, status: int = 1) -> NoReturn:
    note("\n".join([message, *getattr(error, "__notes__", [])]))
    sys.exit(status)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="sasrec-fast")
def main() -> None:
    """Train and run SASRec, fast. Start with `sasrec-fast demo`."""
