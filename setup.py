"""Builds attnhead_ext._C. It links no part of torch, so one build serves every torch version."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from torch.utils import cpp_extension

sys.path.insert(0, str(Path(__file__).resolve().parent / "csrc"))
import toolchain


def extension() -> Extension:
    cuda = toolchain.find_cuda()
    module = Extension(
        "attnhead_ext._C",
        [os.path.relpath(path) for path in toolchain.sources(with_cuda=cuda is not None)],
        # From torch come only pybind11 and the DLPack header.
        include_dirs=[str(toolchain.CSRC), *cpp_extension.include_paths()],
        extra_compile_args={"cxx": list(toolchain.CXX_FLAGS)},
        extra_link_args=["-fopenmp"],
        language="c++",
    )
    if cuda is None:
        print("attnhead_ext: nvcc was not found, so this build is CPU-only", file=sys.stderr)
        return module

    architectures = toolchain.wanted_architectures(cuda)
    print(f"attnhead_ext: building for CUDA {architectures} with {cuda.nvcc}", file=sys.stderr)
    module.define_macros.append((toolchain.CUDA_MACRO, None))
    module.extra_compile_args["nvcc"] = toolchain.NVCC_FLAGS + toolchain.gencode_flags(
        architectures
    )
    # A private copy of the CUDA runtime, which torch's own copy cannot take the place of.
    module.library_dirs += map(str, cuda.library_dirs)
    module.libraries += ["cudart_static", "dl", "rt", "pthread"]
    module.extra_link_args.append("-Wl,--exclude-libs,ALL")
    # Torch finds no toolkit when it is a CPU build, and refuses one of another major version than
    # its own. Neither matters to a module that does not link it.
    cpp_extension.CUDA_HOME = str(cuda.root)
    cpp_extension._check_cuda_version = lambda *_: None
    return module


setup(ext_modules=[extension()], cmdclass={"build_ext": cpp_extension.BuildExtension})
