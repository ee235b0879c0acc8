"""Ctrl-C ends a long call on the CPU. Each of these would take minutes."""

import signal

import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah
from attnhead_ext import kernels, spec
from targets import cpu_threads

TOKENS = 1 << 20


def backward(q):
    """Without the forward pass, which would take as long. One head's is a single task."""
    problem = spec.describe(q, q, q, None)
    results = kernels.new_results(problem, False, True)
    for saved in (results.out, results.row_state):
        saved.fill_(1)
    kernels.on_device(kernels.backward, q, problem, results, q, None, False)


CALLS = {
    "forward": lambda q: ah.attention(q, q, q),
    "backward": backward,
    "statistics": lambda q: ah.head_stats(q, q),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", CALLS)
def test_a_signal_is_handled_inside_the_kernel(name, threads):
    q, small = torch.randn(1, 1, TOKENS, 16), torch.randn(1, 2, 300, 16)
    expected, handled = ah.attention(small, small, small), []

    def interrupt(*_):
        # Signals that arrive during a call that does not look for them count as one.
        handled.append(ah.attention(small, small, small))
        if len(handled) == 3:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, 0.3, 0.1)
    try:
        with cpu_threads(threads), pytest.raises(KeyboardInterrupt):
            CALLS[name](q)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert_close([handled[0], ah.attention(small, small, small)], [expected, expected])
