"""How the extension is compiled on this machine. setup.py and the emulator's build both use it."""

from toolchain.architectures import gencode_flags, target_name
from toolchain.flags import CSRC, CUDA_MACRO, CXX_FLAGS, NVCC_FLAGS, sources
from toolchain.plan import BuildError, Plan, plan_build, usable_toolkit
from toolchain.toolkit import CudaToolkit

__all__ = [
    "CSRC",
    "CUDA_MACRO",
    "CXX_FLAGS",
    "NVCC_FLAGS",
    "BuildError",
    "CudaToolkit",
    "Plan",
    "gencode_flags",
    "plan_build",
    "sources",
    "target_name",
    "usable_toolkit",
]
