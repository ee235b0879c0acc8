"""Kernels that Triton compiles at test time, and that the emulator must get right.

Triton's output is known to work on real GPUs. An emulator that shared our kernels' misreading of
the hardware would fail here.
"""
