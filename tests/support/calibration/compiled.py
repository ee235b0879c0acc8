"""Compiling a Triton kernel without a GPU, and launching it on the emulator."""

import functools
import os
import struct
from dataclasses import dataclass, field
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

import emulator

_TYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


@dataclass
class Mapped:
    """A tensor that the kernel reaches through a tensor map. Gluon also needs the box's layout."""

    tensor: torch.Tensor
    box: list[int]
    layout: object = None

    def type_name(self):
        layout = f",{self.layout!r}" if self.layout else ""
        return f"tensordesc<{_TYPE_NAMES[self.tensor.dtype]}{self.box}{layout}>"

    def parameters(self, choice):
        """`choice` holds the box and swizzle that Triton settled on."""
        x = self.tensor
        strides = [stride * x.element_size() for stride in x.stride()[-2::-1]]
        box = list(choice["block_size"])[::-1]
        yield emulator.load().tensor_map(
            x.data_ptr(), x.shape[::-1], strides, box, choice["swizzle"]
        )
        yield from (struct.pack("i", size) for size in x.shape)
        yield from (struct.pack("q", stride) for stride in x.stride())


@dataclass
class Case:
    """A launch, and what it must leave in `out`."""

    kernel: triton.JITFunction
    architecture: int
    arguments: list  # tensors, Mapped tensors and integers
    out: torch.Tensor
    expected: torch.Tensor
    constants: dict = field(default_factory=dict)
    grid: tuple[int, int, int] = (1, 1, 1)
    tolerance: float = 0.0
    options: dict = field(default_factory=dict)

    @property
    def ptx(self):
        return self._compiled.asm["ptx"]

    def run(self, order="forward", ptx=None):
        metadata = self._compiled.metadata
        choices = iter(metadata.tensordesc_meta or [])
        parameters, tensors = [], []
        for argument in self._variables.values():
            if isinstance(argument, int):
                parameters.append(struct.pack("i", argument))
            elif isinstance(argument, Mapped):
                parameters += argument.parameters(next(choices))
                tensors.append(argument.tensor)
            else:
                parameters.append(struct.pack("P", argument.data_ptr()))
                tensors.append(argument)
        parameters += [bytes(8)] * 2  # Triton's two scratch pointers, which these kernels never use

        self.out.fill_(torch.nan)
        emulator.launch_ptx(
            ptx or self.ptx,
            parameters,
            tensors,
            architecture=self.architecture,
            order=order,
            grid=self.grid,
            threads=32 * metadata.num_warps,
            shared_bytes=metadata.shared,
        )
        torch.testing.assert_close(
            self.out.double(), self.expected, atol=self.tolerance, rtol=0, equal_nan=True
        )

    @property
    def _variables(self):
        """As in a real launch, an integer 1 is compiled in."""
        named = zip(self.kernel.arg_names, self.arguments, strict=False)
        return {name: x for name, x in named if not (isinstance(x, int) and x == 1)}

    @functools.cached_property
    def _compiled(self):
        signature, aligned, constants = {}, {}, {}
        for index, name in enumerate(self.kernel.arg_names):
            argument = self._variables.get(name)
            if argument is None:
                signature[name], constants[name] = "constexpr", self.constants.get(name, 1)
            elif isinstance(argument, Mapped):
                signature[name] = argument.type_name()
            else:
                is_integer = isinstance(argument, int)
                signature[name] = "i32" if is_integer else f"*{_TYPE_NAMES[argument.dtype]}"
                if not is_integer or argument % 16 == 0:  # or Triton would not use cp.async
                    aligned[index,] = [["tt.divisibility", 16]]
        source_type = GluonASTSource if self.kernel.is_gluon() else ASTSource
        with mock.patch.dict(os.environ, TRITON_DISABLE_LINE_INFO="1"):
            return triton.compile(
                source_type(self.kernel, signature, constants, aligned),
                target=GPUTarget("cuda", self.architecture, 32),
                options={"num_warps": 4, "num_stages": 3, **self.options},
            )
