"""Translates the kernels to C. `meson.build` runs this script.

Usage: translate_kernels.py SOURCE_ROOT OUTPUT_DIRECTORY MODULE...

Starting Cython takes as long as translating a kernel, so a few processes translate all of them.
A C file that is newer than its inputs is not rewritten, so the C compiler skips it too.
"""

import gc
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from Cython.Build.Dependencies import create_dependency_tree
from Cython.Compiler.Main import main as run_cython

SHARED_MODULE = "tfqueues._kernels._cyutility"
DIRECTIVES = (
    "boundscheck=False,wraparound=False,cdivision=True,auto_pickle=False,infer_types=True,"
    "freethreading_compatible=True,embedsignature.format=clinic"
)


def get_source_path(module: str) -> str:
    """Return the source of `module`. An AVX2 build has the source of the ordinary one."""
    return module.removesuffix("_avx2").replace(".", "/") + ".py"


def is_outdated(module: str, output_path: Path) -> bool:
    if not output_path.exists():
        return True
    input_paths = {__file__}
    if module != SHARED_MODULE:
        input_paths |= create_dependency_tree().all_dependencies(get_source_path(module))
    return max(map(os.path.getmtime, input_paths)) >= output_path.stat().st_mtime


def translate_module(module: str, output_path: Path) -> None:
    if module == SHARED_MODULE:
        # No kernel uses a typed memoryview, whose support code is slow to build.
        arguments = ["generate-shared", str(output_path), "--exclude", "MemoryView"]
    else:
        arguments = [get_source_path(module), "-o", str(output_path), "-I", ".", "-3"]
        arguments += ["--fast-fail", "-X", DIRECTIVES, "--shared", SHARED_MODULE]
    sys.argv = ["cython", *arguments, "--module-name", module]
    # Cython's syntax trees are live until the module is written, so collecting earlier is wasted.
    gc.disable()
    try:
        run_cython(command_line=True)
    except BaseException:
        output_path.unlink(missing_ok=True)
        raise
    gc.collect()
    gc.freeze()


def main(source_root: str, output_directory: str, *modules: str) -> None:
    output_paths = {module: Path(output_directory, f"{module}.c").resolve() for module in modules}
    os.chdir(source_root)
    outdated = [module for module, path in output_paths.items() if is_outdated(module, path)]
    with ProcessPoolExecutor() as pool:
        futures = {
            pool.submit(translate_module, name, output_paths[name]): name for name in outdated
        }
        for count, future in enumerate(as_completed(futures), 1):
            future.result()
            print(f"[{count}/{len(futures)}] Translated {futures[future]}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
