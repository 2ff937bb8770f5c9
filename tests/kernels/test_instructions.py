import re
import shutil
import subprocess
from pathlib import Path

import pytest

from sasrec_fast.kernels import cpu

BUILT = sorted(Path(cpu.__file__).parent.glob("_avx512*.so"))


@pytest.mark.skipif(not (BUILT and shutil.which("objdump")), reason="needs the AVX-512 build, and objdump")
def test_bf16_instructions_stay_inside_the_bf16_products():
    """Anywhere else a compiler may run them early, and a chip with AVX-512 but no bf16 would die of it."""
    listing = subprocess.run(["objdump", "-d", BUILT[0]], capture_output=True, text=True, check=True).stdout
    functions = re.findall(r"^\w+ <(.+)>:\n((?:.+\n)+)", listing, re.MULTILINE)
    users = [name for name, body in functions if re.search(r"\tv\w*bf16", body)]
    assert users
    assert [name for name in users if not re.search("[Bb]f16|pair_rows|pair_columns", name)] == []
