"""What ptxas makes of a kernel's PTX. Needs nvcc's toolkit and Triton's cuobjdump, but no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import triton

import toolchain

# A multiprocessor's shared memory in KiB, what it reserves of that for each block, and its warps.
_MULTIPROCESSORS = {75: (64, 0, 32), 80: (164, 1, 64), 86: (100, 1, 48), 90: (228, 1, 64)}
ARCHITECTURES = list(_MULTIPROCESSORS)


@dataclass(frozen=True)
class MachineCode:
    registers: int  # for each thread
    spilled_bytes: int  # a thread's stack frame: spills, and arrays that missed the registers
    notes: list[str]  # ptxas's C75xx remarks. It has then serialised or repaired a wgmma.
    opcodes: set[str]
    listing: str


@cache
def _ptxas() -> Path:
    cuda = toolchain.usable_toolkit()
    assert cuda is not None
    return cuda.root / "bin" / "ptxas"


@cache
def assemble(ptx: str, architecture: int) -> MachineCode:
    cuobjdump = Path(triton.knobs.nvidia.cuobjdump.path)
    target = toolchain.target_name(str(architecture))
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        ptxas = [_ptxas(), "-v", f"-arch=sm_{target}", source, "-o", binary]
        log = subprocess.check_output(list(map(str, ptxas)), stderr=subprocess.STDOUT, text=True)
        # cuobjdump runs the nvdisasm that lies beside it.
        listing = subprocess.check_output(
            [cuobjdump, "-sass", binary], env={"PATH": str(cuobjdump.parent)}, text=True
        )
    return MachineCode(
        registers=int(re.findall(r"Used (\d+) registers", log)[0]),
        spilled_bytes=int(re.findall(r"(\d+) bytes stack frame", log)[0]),
        notes=re.findall(r"C75\d\d.*", log),
        opcodes=set(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\w+)", listing)),
        listing=listing,
    )


def assemble_all(texts: Iterable[str], architecture: int) -> list[MachineCode]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(assemble, architecture=architecture), texts))


def blocks_per_multiprocessor(
    architecture: int, registers: int, threads: int, shared_bytes: int
) -> int:
    shared_kib, reserved_kib, most_warps = _MULTIPROCESSORS[architecture]
    # Each of the four schedulers has 512 registers a lane, and hands them out in eights.
    warps_by_registers = 4 * (512 // (registers + -registers % 8))
    by_shared = 1024 * shared_kib // max(shared_bytes + 1024 * reserved_kib, 1)
    warps: int = triton.cdiv(threads, 32)
    return min(min(most_warps, warps_by_registers) // warps, by_shared)


@cache
def short_name(mangled: str) -> str:
    """A kernel's name, without its namespaces and template arguments."""
    name = subprocess.check_output(["c++filt", "--no-params", mangled], text=True)
    return name.split("<")[0].split("::")[-1].strip()
