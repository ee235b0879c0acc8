"""Builds the emulator, linked with the CUDA kernels as they ship, into build/emulator."""

import fcntl
import importlib.util
import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

import ninja
from torch.utils import cpp_extension

import toolchain
from emulator import nvcc_flags

HERE = Path(__file__).resolve().parent
FOLDER = toolchain.CSRC.parent / "build" / "emulator"

# The PTX that the shipped machine code is assembled from, left as text.
PTX_FLAGS = ["--no-compress"]
PTX_FLAGS += [f"-gencode=arch=compute_{n},code=compute_{n}" for n in ("75", "80", "90a")]
EMULATOR_FLAGS = ["-std=c++20", "-O3", "-march=native", "-fwrapv", "-fno-strict-aliasing", "-Wall"]
# Without -Bsymbolic, the real runtime that torch loads would take the stand-ins' place.
LINK_FLAGS = ["-shared", "-fopenmp", "-Wl,-Bsymbolic"]
# Every tensor reaches the bindings through `describe`, so module.cpp relabels it there.
LINK_FLAGS.append("-Wl,--wrap=_ZN8attnhead8bindings8describeEN8pybind116handleE")


def _commands(cuda):
    """Each source file, and the command that compiles it."""
    cxx = [os.environ.get("CXX", "c++"), *toolchain.CXX_FLAGS, "-fPIC", f"-I{toolchain.CSRC}"]
    libraries = [
        *cpp_extension.include_paths(),
        sysconfig.get_path("include"),
        cuda.include_dir,
    ]
    cxx += [f"-isystem{folder}" for folder in libraries]
    nvcc = [str(cuda.nvcc), *nvcc_flags(), *PTX_FLAGS, *cuda.flags]
    for source in toolchain.sources(with_cuda=True):
        if source.suffix == ".cu":
            yield source, nvcc
        elif source.parent.name == "bindings" and source.stem not in ("module", "bind_cpu"):
            yield source, cxx
    for source in sorted(HERE.rglob("*.cpp")):
        yield source, [*cxx, *EMULATOR_FLAGS, f"-I{HERE}"]


def _write_plan(cuda, library):
    with (FOLDER / "build.ninja").open("w") as file:
        plan = ninja.Writer(file)
        plan.rule("compile", "$run -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
        plan.rule("link", shlex.join([os.environ.get("CXX", "c++"), *LINK_FLAGS]) + " $in -o $out")
        objects = []
        for source, command in _commands(cuda):
            name = f"{source.parent.name}/{source.name}.o"
            variables = {"run": ninja.escape(shlex.join(command))}
            objects += plan.build(name, "compile", str(source), variables=variables)
        plan.build(library.name, "link", objects)


def build(cuda):
    """Returns the loaded module. Only what has changed since the last run is compiled."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    library = FOLDER / f"_emulated{sysconfig.get_config_var('EXT_SUFFIX')}"
    jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # several test processes may start at once
        _write_plan(cuda, library)
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "--quiet", "-C", FOLDER, *jobs], check=True)
    spec = importlib.util.spec_from_file_location("_emulated", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
