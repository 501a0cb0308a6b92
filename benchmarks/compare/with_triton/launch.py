"""The two ways to start a Triton kernel, whose parameters are inputs, outputs and constants.

Sizes are constants. jax-triton tells the compiler nothing of a scalar's alignment, and the loads
that depend on one would not be vectorised.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from compare.passes import Array, Arrays

Grid = Callable[[dict[str, int]], tuple[int, ...]]  # from the constants that tuning chose


class Output(NamedTuple):
    shape: Sequence[int]
    like: Array = None  # gives the type, which is otherwise float32


def like(array: Array) -> Output:
    return Output(array.shape, array)


class Launch(Protocol):
    def __call__(
        self, kernel: Any, grid: Grid, inputs: Arrays, outputs: Sequence[Output], **constants: Any
    ) -> Arrays: ...


def through_jax(
    kernel: Any, grid: Grid, inputs: Arrays, outputs: Sequence[Output], **constants: Any
) -> Arrays:
    shapes = [
        jax.ShapeDtypeStruct(x.shape, "float32" if x.like is None else x.like.dtype)
        for x in outputs
    ]
    call = importlib.import_module("jax_triton").triton_call
    return tuple(call(*inputs, kernel=kernel, out_shape=shapes, grid=grid, **constants))


def directly(
    kernel: Any, grid: Grid, inputs: Arrays, outputs: Sequence[Output], **constants: Any
) -> Arrays:
    torch = importlib.import_module("torch")
    results = tuple(
        inputs[0].new_empty(x.shape, dtype=torch.float32 if x.like is None else x.like.dtype)
        for x in outputs
    )
    kernel[grid](*inputs, *results, **constants)
    return results
