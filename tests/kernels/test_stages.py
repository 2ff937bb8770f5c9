import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_driver_for_other_processors_keeps_up_with_the_kernels():
    """`make check-aarch64` is run seldom, and should not be found broken when it is."""
    sources = HERE.parents[1] / "kernels" / "cpu" / "csrc"
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{sources}", HERE / "stages.cpp"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
