"""Builds attnhead_ext._C. It links no part of torch, so one build serves every torch version."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from torch.utils import cpp_extension

sys.path.insert(0, str(Path(__file__).resolve().parent / "csrc"))
import toolchain


class Build(cpp_extension.BuildExtension):
    """Looks at the machine only when it compiles, so that an sdist can be made anywhere."""

    def run(self) -> None:
        try:
            plan = toolchain.plan_build()
        except toolchain.BuildError as error:
            sys.exit(f"attnhead_ext: {error}")
        print(f"attnhead_ext: building {plan.record()}", file=sys.stderr)
        (module,) = self.extensions
        module.include_dirs.append(str(self._write_record(plan).parent))
        if plan.cuda is not None:
            add_cuda(module, plan.cuda, toolchain.gencode_flags(plan.architectures))
        super().run()

    def _write_record(self, plan: toolchain.Plan) -> Path:
        """As a C++ string, which bindings/module.cpp includes."""
        path = Path(self.build_temp, "build_record.inc").resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'R"record({plan.record()})record"\n')
        return path


def source_paths(with_cuda: bool) -> list[str]:
    return [os.path.relpath(path) for path in toolchain.sources(with_cuda)]


def add_cuda(module: Extension, cuda: toolchain.CudaToolkit, gencode_flags: list[str]) -> None:
    module.sources = source_paths(with_cuda=True)
    module.define_macros.append((toolchain.CUDA_MACRO, None))
    module.extra_compile_args["nvcc"] = toolchain.NVCC_FLAGS + cuda.flags + gencode_flags
    # A private copy of the CUDA runtime, which torch's own copy cannot take the place of.
    module.library_dirs += map(str, cuda.library_dirs)
    module.libraries += ["cudart_static", "dl", "rt", "pthread"]
    module.extra_link_args.append("-Wl,--exclude-libs,ALL")
    # Torch finds no toolkit when it is a CPU build, and refuses one of another major version than
    # its own. Neither matters to a module that does not link it.
    cpp_extension.CUDA_HOME = str(cuda.root)
    cpp_extension._check_cuda_version = lambda *_: None


extension = Extension(
    "attnhead_ext._C",
    source_paths(with_cuda=False),
    # From torch come only pybind11 and the DLPack header.
    include_dirs=[str(toolchain.CSRC), *cpp_extension.include_paths()],
    extra_compile_args={"cxx": list(toolchain.CXX_FLAGS)},
    extra_link_args=["-fopenmp"],
    language="c++",
)
setup(ext_modules=[extension], cmdclass={"build_ext": Build})
