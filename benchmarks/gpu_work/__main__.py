import os

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from tests.gpu.strict_interpreter import install

from .report import main

install(watching=False)
raise SystemExit(main())
