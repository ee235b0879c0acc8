"""The calls that each family of kernels is checked on, and the child process that runs them.

Private. `kernels.GpuCheck` starts this package as a program, for `attnhead check` and for a GPU's
first call.
"""

from attnhead_ext.selfcheck.cases import Case, Job, Size
from attnhead_ext.selfcheck.large_calls import LargeCall

__all__ = ["Case", "Job", "LargeCall", "Size"]
