"""The handlers keep nothing of a call. tests/fuzz/leaks.c shows the same of the rest."""

import ctypes

import jax
import numpy as np
from jax import lax

from jax_aiter.rmsnorm import rms_norm
from support import hlo

CALLS = 100_000


class Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [("fields", 10 * ctypes.c_size_t)]
    MAPPED, IN_USE = 4, 7


def heap_bytes():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Heap
    fields = mallinfo2().fields
    return fields[Heap.MAPPED] + fields[Heap.IN_USE]


def test_calls_through_xla_leave_the_heap_as_it_was():
    """The rows are enough for a call to borrow XLA's threads."""

    def repeated(x, count):
        return lax.fori_loop(0, count, lambda _, x: rms_norm(x, x[0]), x)

    x = np.ones((17, 1024), np.float32)
    compiled = jax.jit(repeated).lower(x, 0).compile()
    assert hlo.kernel_calls(compiled, "rms_norm") == 1
    compiled(x, 1000).block_until_ready()
    before = heap_bytes()
    compiled(x, CALLS).block_until_ready()
    assert heap_bytes() - before < 8 * CALLS  # the smallest block takes 32 bytes
