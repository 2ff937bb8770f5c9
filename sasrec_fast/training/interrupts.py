"""Holds Ctrl-C back until the run is in a state that can be stored."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupt(wanted: bool) -> Iterator[threading.Event]:
    """The event is set by the first Ctrl-C. A second one interrupts at once."""
    pressed = threading.Event()
    ours = threading.current_thread() is threading.main_thread()
    if not (wanted and ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield pressed
        return

    def remember(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, remember)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed.is_set():
        raise KeyboardInterrupt
