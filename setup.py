"""Builds the cpu kernels, once for each instruction set. With no compiler, the rest still installs.

CXX, CXXFLAGS and LDFLAGS are honoured. SASREC_FAST_SANITIZE=1 adds AddressSanitizer and UBSan, and
SASREC_FAST_OPENMP=0 builds without threads.
"""

import os
import platform
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels/cpu/csrc")
NANOBIND = Path(nanobind.include_dir()).parent
AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mpopcnt"]
INSTRUCTION_SETS = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
    # Overrides a -march in CXXFLAGS, which would put the builder's instructions into every module.
    OLDEST = ["-march=x86-64"]
    INSTRUCTION_SETS = {"avx512": OLDEST + AVX512, "avx2": OLDEST + AVX2, "baseline": OLDEST}

COMPILE = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-DNDEBUG",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-math-errno",
]
# Python's own flags make signed overflow wrap, which keeps loop counters from being widened.
COMPILE += ["-fno-wrapv", "-Wno-psabi"]
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1", "-DSASREC_SANITIZE"]
# What the kernels need of a compiler and a system. Microsoft's compiler, for one, has only the first two.
PROBE = """
#include <Python.h>
#include <optional>
#include <pthread.h>
#include <sys/mman.h>
typedef float Floats __attribute__((vector_size(16)));
void f() {
#pragma omp parallel
;}
"""


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        if not self._accepts([]):
            print(
                "warning: no C++17 compiler, so sasrec-fast will use its slower torch back end",
                file=sys.stderr,
            )
            self.extensions = []
            return
        shared = SANITIZE if os.environ.get("SASREC_FAST_SANITIZE") == "1" else []
        # Plain -fopenmp, and never a vendored runtime: that is what makes the threads torch's own.
        if os.environ.get("SASREC_FAST_OPENMP") != "0" and self._accepts(["-fopenmp"]):
            shared = [*shared, "-fopenmp"]
        includes = [str(NANOBIND / "include"), str(NANOBIND / "ext/robin_map/include")]

        def compile_one(source: Path, folder: str, flags: list[str]) -> list[str]:
            output = str(Path(self.build_temp) / folder)
            return self.compiler.compile([str(source)], output, include_dirs=includes, extra_postargs=flags)

        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            jobs = [
                pool.submit(
                    compile_one, SOURCES / "bindings.cpp", ext.name, COMPILE + ext.extra_compile_args + shared
                )
                for ext in self.extensions
            ]
            runtime = compile_one(
                NANOBIND / "src/nb_combined.cpp",
                "nanobind",
                [*COMPILE, *INSTRUCTION_SETS["baseline"], "-Os", "-fno-strict-aliasing"],
            )
        for ext, job in zip(self.extensions, jobs, strict=True):
            if job.exception():  # an old assembler may lack one set's instructions
                print(f"warning: {ext.name} was left out: {job.exception()}", file=sys.stderr)
                continue
            path = self.get_ext_fullpath(ext.name)
            self.compiler.link_shared_object(
                job.result() + runtime, path, extra_postargs=shared, target_lang="c++"
            )

    def _accepts(self, flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder) / "probe.cpp"
            source.write_text(PROBE)
            try:
                objects = self.compiler.compile(
                    [str(source)], folder, extra_postargs=[*COMPILE, "-w", *flags]
                )
                self.compiler.link_shared_object(
                    objects, f"{folder}/probe.so", extra_postargs=flags, target_lang="c++"
                )
            except Exception:  # setuptools' errors for a missing or failing compiler have no common base
                return False
        return True


setup(
    # `kernels` is a name that others install, so that folder goes inside the package.
    packages=[
        *find_packages(include=["sasrec_fast", "sasrec_fast.*"], exclude=["sasrec_fast.kernels*"]),
        "sasrec_fast.kernels",
        "sasrec_fast.kernels.cpu",
        "sasrec_fast.kernels.gpu",
    ],
    package_data={
        "sasrec_fast": ["py.typed"],
        "sasrec_fast.studies": ["*.jinja"],
        "sasrec_fast.serve": ["*.html"],
    },
    package_dir={"sasrec_fast.kernels": "kernels"},
    ext_modules=[
        Extension(
            f"sasrec_fast.kernels.cpu._{name}",
            [str(SOURCES / "bindings.cpp")],
            depends=sorted(str(header) for header in SOURCES.glob("*.h")),
            extra_compile_args=[*flags, f"-DSASREC_MODULE=_{name}"],
            optional=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    cmdclass={"build_ext": BuildKernels},
)
