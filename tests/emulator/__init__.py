"""Runs the CUDA kernels' real launchers and PTX on host memory. See docs/emulator.md."""

import functools
import os
from contextlib import contextmanager
from unittest import mock

import pytest
from torch.utils.dlpack import to_dlpack

import toolchain
from attnhead_ext.ops import _backend

ORDERS = ("forward", "reverse", "random")


@functools.cache
def _built():
    cuda = toolchain.find_cuda()
    if cuda is None:
        return None
    from emulator.build import build

    return build(cuda)


def load():
    """The compiled module. Without nvcc the calling test is skipped, and in CI it fails."""
    if _built() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the emulator needs nvcc")
    return _built()


@contextmanager
def emulating(architecture, order="random"):
    """Sends CPU tensors to the CUDA back end, on an emulated GPU of that architecture."""
    module = load()
    device = module.device_number(architecture)
    module.set_order(getattr(module.Order, order))

    def backend_for(_tensor):
        cuda = module.Cuda(device, 0)
        return _backend.Backend(cuda, cuda, lambda x: module.on_device(to_dlpack(x), device))

    with mock.patch.object(_backend, "backend_for", backend_for):
        yield module
