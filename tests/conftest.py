"""Property-based tests are seeded and quick. `--hypothesis-profile=thorough` searches longer, unseeded."""

import os
import signal

from hypothesis import HealthCheck, settings

_UNHURRIED = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("quick", derandomize=True, max_examples=60, database=None, **_UNHURRIED)
settings.register_profile("thorough", derandomize=False, max_examples=2000, **_UNHURRIED)


def pytest_configure(config):
    if not config.getoption("hypothesis_profile"):
        settings.load_profile("quick")
    # A shell's background job ignores Ctrl-C, and so would the processes that tests start and interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.environ.get("TRITON_INTERPRET") == "1":
        from .gpu.strict_interpreter import install

        install()
