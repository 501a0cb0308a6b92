"""The dense matrix product, and its gradients."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_aiter._binding import Kernel, Launch, Operator, View
from jax_aiter._binding.call import Output
from jax_aiter._binding.checks import F32, HALF_TYPES, require_one_type, static_dtype

_LARGE = 2**27  # multiply-adds; a smaller product takes about as long as its launch


def _definition(
    a: jax.Array,
    b: jax.Array,
    c: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    exact: bool,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> dict[str, jax.Array]:
    precision = lax.Precision.HIGHEST if exact else None
    batch, summed = tuple(range(a.ndim - 2)), (a.ndim - 1,)
    out = lax.dot_general(a, b, ((summed, summed), (batch, batch)), precision, F32)
    if alpha != 1:
        out = alpha * out
    if c is not None:
        out += beta * c.astype(F32)
    if bias is not None:
        out += jnp.broadcast_to(bias.astype(F32), out.shape)
    return {"out": out}


def is_large(sizes: Mapping[str, int]) -> bool:
    return math.prod(sizes.values()) >= _LARGE


@functools.cache
def _product(left: str, right: str, summed: str, exact: bool) -> Kernel:
    """One of the products over the axes `...`, N and K. All are the same C function."""
    signature = {"a": f"{left} {summed}", "b": f"{right} {summed}", "out": f"{left} {right}"}
    return Kernel(
        "gemm",
        signature,
        functools.partial(_definition, exact=exact),
        split=("...", "N"),
        any_strides=("a", "b"),
        xla_beats_portable=is_large,
    )


@functools.cache
def product_with_terms(
    left: str, right: str, summed: str, *, batch: bool = False, exact: bool = False
) -> Kernel:
    """The same with `alpha`, c and a bias. In a batch the axes are M, N and K, behind `...`."""
    outer = "... " * batch
    signature = {
        "a": f"{outer}{left} {summed}",
        "b": f"{outer}{right} {summed}",
        **dict.fromkeys(("c", "out"), f"{outer}{left} {right}"),
        "bias": right,
    }
    return Kernel(
        "gemm_batched",
        signature,
        functools.partial(_definition, exact=exact),
        split=("...", "M", "N") if batch else ("...", "N"),
        any_strides=("a", "b"),
        xla_beats_portable=is_large,
    )


def _multiply(
    launch: Launch, axes: str, a: View, b: View, out: Output, exact: bool, alpha: float
) -> View:
    """Without a scale it is the plain product, which has the most tuned kernels."""
    left, right, summed = axes.split()
    inputs, outputs = {"a": a, "b": b}, {"out": out}
    if alpha == 1:
        return launch(_product(left, right, summed, exact), inputs, outputs)[0]
    kernel = product_with_terms(left, right, summed, exact=exact)
    return launch(kernel, inputs, outputs, alpha=alpha)[0]


def _forward(
    launch: Launch, a: View, b: View, *, dtype: DTypeLike | None = None, exact: bool = False
) -> tuple[list[View], tuple[View, View]]:
    """`dtype` is the result's. With `exact`, no float32 operand or cotangent loses any bits."""
    out = jnp.dtype(a.dtype if dtype is None else dtype)
    return launch(_product("...", "N", "K", exact), {"a": a, "b": b}, {"out": out}), (a, b)


def _forward_16_bit(
    launch: Launch, a: View, b: View, *, dtype: DTypeLike | None
) -> tuple[list[View], tuple[View, View]]:
    require_one_type("gemm", HALF_TYPES, a=a, b=b)
    dtype = static_dtype("gemm", "out_dtype", a.dtype if dtype is None else dtype, (a.dtype, F32))
    return _forward(launch, a, b, dtype=dtype)


def _backward(
    launch: Launch, operands: tuple[View, View], dout: View, *, exact: bool = False, **_: object
) -> dict[str, View]:
    a, b = operands
    dout = dout if exact else as_factor(dout, a, b)
    return {
        "a": left_gradient(launch, dout, b, a, exact=exact),
        "b": right_gradient(launch, dout, a, b.is_transposed, b.dtype, exact=exact),
    }


def as_factor(dout: View, a: View, b: View) -> View:
    """In bfloat16 a float32 cotangent keeps its range, and can use the matrix units."""
    if a.dtype == b.dtype == jnp.bfloat16:
        return View(dout.base.astype(a.dtype), dout.layout)
    return dout


def product(launch: Launch, a: View, b: View, dtype: DTypeLike) -> View:
    """`a @ b.T` as a step of another operator."""
    kernel = _product("...", "N", "K", a.dtype == F32)
    return launch(kernel, {"a": a, "b": b}, {"out": jnp.dtype(dtype)})[0]


@functools.cache
def _adding(exact: bool) -> Kernel:
    kernel = product_with_terms("...", "N", "K", exact=exact)
    return dataclasses.replace(kernel, overwrites=(("out", "c"),))


def add_product(launch: Launch, total: View, a: View, b: View) -> View:
    """`total + a @ b.T` in total's own memory, rounded once."""
    inputs = {"a": a, "b": b, "c": total}
    return launch(_adding(a.dtype == F32), inputs, {"out": total.dtype}, alpha=1.0, beta=1.0)[0]


def left_gradient(
    launch: Launch, dout: View, b: View, like: View, *, exact: bool = False, alpha: float = 1.0
) -> View:
    """That of a, in the type and the order of axes of `like`."""
    if not like.is_transposed:
        return _multiply(launch, "... K N", dout, b.T, like, exact, alpha)
    result = _multiply(launch, "K ... N", b.T, dout, _last_axis_first(like), exact, alpha)
    return result.transpose(*range(1, like.ndim), 0)


def right_gradient(
    launch: Launch,
    dout: View,
    a: View,
    transposed: bool,
    dtype: DTypeLike | None = None,
    *,
    exact: bool = False,
    alpha: float = 1.0,
) -> View:
    """That of b, by default in a's type. The kernel writes rows, so for a transposed b it swaps
    the operands."""
    left, right = _last_axis_first(dout), _last_axis_first(a)
    out = jnp.dtype(a.dtype if dtype is None else dtype)
    if transposed:
        return _multiply(launch, "K N ...", right, left, out, exact, alpha).T
    return _multiply(launch, "N K ...", left, right, out, exact, alpha)


def _last_axis_first(x: View) -> View:
    return x.transpose(-1, *range(x.ndim - 1))


gemm = Operator("gemm", ("a", "b"), _forward_16_bit, _backward, rows=("a",))

# Takes float32 too, and leaves the types to its caller: bfloat16 and float16 must not mix.
any_float_gemm = Operator("gemm", ("a", "b"), _forward, _backward, rows=("a",))
