"""Fuzz the parsers of records, CSV files and frames with atheris, under AddressSanitizer.

    ./dev fuzz examples -max_total_time=120
    ./dev fuzz files -max_total_time=60
    ./dev fuzz csv_rows -max_total_time=60
    ./dev fuzz csv_files -max_total_time=60
    ./dev fuzz frames -max_total_time=60

It requires Clang, or a compatible compiler in $CC. Arguments after the target are passed to
libFuzzer. The instrumented kernels, the corpus and any crashing inputs are written to build/fuzz.
"""

import importlib.util
import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

import atheris
import numpy as np

ROOT_DIRECTORY = Path(__file__).resolve().parents[2]
BUILD_DIRECTORY = ROOT_DIRECTORY / "build" / "fuzz"
KERNEL_MODULES = [
    "tfqueues.records._kernels.example",
    "tfqueues.records._kernels.framing",
    "tfqueues.remote._kernels.codec",
    "tfqueues.remote._kernels.frames",
]
INSTRUMENTED_PACKAGES = ["tfqueues.records", "tfqueues.data._readers.csv"]
# For each target, its module in this package and the function that checks one input.
TARGETS = {
    "examples": ("record_properties", "check_example"),
    "files": ("record_properties", "check_file_with_valid_header"),
    "csv_rows": ("csv_properties", "check_rows"),
    "csv_files": ("csv_properties", "check_file"),
    "frames": ("frame_properties", "check_frames"),
}
# A frame may declare a buffer of any size, and the parser must survive its failed allocation.
ASAN_OPTIONS = {"frames": ":allocator_may_return_null=1:max_allocation_size_mb=32"}


def get_library_path(module_name):
    return BUILD_DIRECTORY / f"{module_name}.so"


def build_kernel(module_name):
    """Compile a kernel with the regular build's Cython directives, and with instrumentation."""
    source_path = ROOT_DIRECTORY / f"{module_name.replace('.', '/')}.py"
    library_path = get_library_path(module_name)
    if library_path.exists() and library_path.stat().st_mtime > source_path.stat().st_mtime:
        return
    directives = runpy.run_path(ROOT_DIRECTORY / "scripts" / "translate_kernels.py")["DIRECTIVES"]
    c_path = library_path.with_suffix(".c")
    # Without `--shared`, Cython's utility code is compiled into the kernel, and is instrumented.
    cython = [sys.executable, "-m", "cython", "-3", "-X", directives, "--module-name", module_name]
    subprocess.run([*cython, source_path, "-o", c_path], check=True)
    flags = ["-shared", "-fPIC", "-g", "-O1", "-fsanitize=address,fuzzer-no-link"]
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]
    compiler = os.environ.get("CC", "clang")
    subprocess.run([compiler, *flags, *includes, c_path, "-o", library_path], check=True)


def restart_with_sanitizer(target):
    environment = {
        "LD_PRELOAD": os.path.join(atheris.path(), "asan_with_fuzzer.so"),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2" + ASAN_OPTIONS.get(target, ""),
        # Python's own allocator would hide an overrun of a small object.
        "PYTHONMALLOC": "malloc",
    }
    os.execve(sys.executable, sys.orig_argv, {**os.environ, **environment})


def load_instrumented_kernel(module_name):
    spec = importlib.util.spec_from_file_location(module_name, get_library_path(module_name))
    sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[module_name])


def run_fuzzer(target, *arguments):
    for module_name in KERNEL_MODULES:
        load_instrumented_kernel(module_name)
    module_name, function_name = TARGETS[target]
    with atheris.instrument_imports(include=INSTRUMENTED_PACKAGES):
        properties = importlib.import_module(f"fuzzing.{module_name}")
    corpus_directory = BUILD_DIRECTORY / target
    corpus_directory.mkdir(exist_ok=True)
    for index, seed_input in enumerate(properties.make_seed_inputs()):
        (corpus_directory / f"seed-{index}").write_bytes(seed_input)
    options = [str(corpus_directory), f"-artifact_prefix={BUILD_DIRECTORY}/", *arguments]
    atheris.Setup([sys.argv[0], *options], getattr(properties, function_name))
    atheris.Fuzz()


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"usage: ./dev fuzz {{{' | '.join(TARGETS)}}} [LIBFUZZER_OPTION...]")
    if "asan_with_fuzzer" in os.environ.get("LD_PRELOAD", ""):
        # Subprocesses, such as an editable install's rebuild, must not run under the sanitizer.
        del os.environ["LD_PRELOAD"]
        run_fuzzer(*sys.argv[1:])
    else:
        BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        for module_name in KERNEL_MODULES:
            build_kernel(module_name)
        restart_with_sanitizer(sys.argv[1])


if __name__ == "__main__":
    main()
