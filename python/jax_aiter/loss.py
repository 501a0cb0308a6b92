"""Loss functions."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jax_aiter._binding import Launch, Operand, Operator, View
from jax_aiter._binding.call import Output
from jax_aiter._binding.checks import (
    F32,
    FLOAT_TYPES,
    I32,
    as_indices,
    require_one_type,
    require_product,
    require_shape,
    static_int,
)
from jax_aiter._binding.view import view
from jax_aiter._loss import chunks
from jax_aiter._ranks import Ranks

__all__ = ["linear_cross_entropy"]

_NAME = "linear_cross_entropy"


def linear_cross_entropy(
    x: Operand,
    w: Operand,
    labels: Operand,
    *,
    ignore_index: int = -100,
    reduction: Literal["none", "mean"] = "none",
    axis_name: str | None = None,
) -> jax.Array:
    """The softmax cross entropy of `x @ w.T`, which it makes for a chunk of tokens at a time.

    Logits and their gradients are rounded to x's type, as in plain JAX, but the label's logit is
    not. All else is float32. A mesh may split the tokens and the vocabulary, and w is not gathered.

    Args:
        x: [..., K], bfloat16, float16 or float32.
        w: [V, K], of x's type.
        labels: [...], integers. One outside 0..V-1 that is not `ignore_index` gives a loss of NaN,
            and no gradient.
        ignore_index: A token with this label has loss 0 and no gradient, whatever its x holds.
        reduction: "mean" is over the tokens that are not ignored, and 0 if there are none. Under
            `grad` it finds the gradients as it goes, in three products. "none" takes a fourth,
            to make the logits again.
        axis_name: Inside a `shard_map`, an axis whose ranks hold equal blocks of w's rows, in
            order. Each passes the same x and labels, and gets the whole loss.

    Returns:
        float32 [...], or a scalar with "mean".

    Raises:
        TypeError: x and w differ in type or are none of those, or labels are not integers.
        ValueError: The shapes do not fit, V is 0, or `reduction` or `axis_name` is unknown.
    """
    if reduction not in ("none", "mean"):
        raise ValueError(f"{_NAME}: reduction must be 'none' or 'mean', not {reduction!r}")
    ignore_index = static_int(_NAME, "ignore_index", ignore_index, minimum=-(2**63))
    operator = _mean if reduction == "mean" else _each
    if abs(ignore_index) < 2**31 - 1:  # or a label could saturate to it, or away from it
        labels = as_indices(labels)
    if axis_name is None:
        return operator(x, w, labels, ignore_index=ignore_index, axes=())[0]
    part = view(w)
    part = View(Ranks.along(_NAME, axis_name).vary(part.base), part.layout)
    (term,) = operator(x, part, labels, ignore_index=ignore_index, axes=(axis_name,))
    total: jax.Array = lax.psum(term, axis_name)
    return total


def _prepare(
    x: View, w: View, labels: View, ignore_index: int, axes: tuple[str, ...]
) -> tuple[dict[str, View], jax.Array]:
    """The routine's inputs, and which labels are wrong."""
    require_one_type(_NAME, FLOAT_TYPES, x=x, w=w)
    require_product(_NAME, x=x, w=w)
    require_shape(_NAME, "labels", labels, x.shape[:-1])
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"{_NAME}: labels must be integers, not {labels.dtype.name}")
    if w.shape[0] == 0:
        raise ValueError(f"{_NAME}: w has shape {list(w.shape)}, so the vocabulary is empty")

    # Each bound is one that the labels' type can hold.
    given, limits = labels.to_array(), jnp.iinfo(labels.dtype)
    last = min(w.shape[0] * (lax.axis_size(axes) if axes else 1) - 1, limits.max)
    counted = jnp.ones_like(given, bool)
    if limits.min <= ignore_index <= limits.max:
        counted = given != labels.dtype.type(ignore_index)
    inside = (given >= 0) & (given <= last)
    ids = jnp.where(counted & inside, given.astype(I32), -1)
    return {"x": x, "w": w, "labels": View(ids)}, counted & ~inside


def _with_gradients(
    launch: Launch, inputs: dict[str, View], dloss: jax.Array, axes: tuple[str, ...]
) -> list[View]:
    """The losses, and the gradients of x and w in `chunks.gradient_type`."""
    dloss = jnp.where(inputs["labels"].base >= 0, dloss, 0)
    dtype, order = chunks.gradient_type(inputs["w"].dtype), inputs["w"].layout.without_window()
    outputs: dict[str, Output] = {"loss": F32, "dx": dtype, "dw": (dtype, order)}
    return launch(chunks.routine(axes), {**inputs, "dloss": View(dloss)}, outputs)


def _finished(like: View, dx: View, dw: View, factor: jax.Array | float = 1.0) -> dict[str, View]:
    return {
        name: View((gradient.base * factor).astype(like.dtype), gradient.layout)
        for name, gradient in {"x": dx, "w": dw}.items()
    }


def _each_forward(
    launch: Launch, x: View, w: View, labels: View, *, ignore_index: int, axes: tuple[str, ...]
) -> tuple[list[View], dict[str, View]]:
    inputs, wrong = _prepare(x, w, labels, ignore_index, axes)
    (loss,) = launch(chunks.routine(axes), inputs, {"loss": F32})
    return [View(jnp.where(wrong, jnp.nan, loss.base))], inputs


def _each_backward(
    launch: Launch, inputs: dict[str, View], dloss: View, *, axes: tuple[str, ...], **_: object
) -> dict[str, View]:
    _loss, dx, dw = _with_gradients(launch, inputs, dloss.base, axes)
    return _finished(inputs["x"], dx, dw)


def _mean_forward(
    launch: Launch, x: View, w: View, labels: View, *, ignore_index: int, axes: tuple[str, ...]
) -> tuple[list[View], list[View]]:
    inputs, wrong = _prepare(x, w, labels, ignore_index, axes)
    count = jnp.maximum(jnp.sum(inputs["labels"].base >= 0), 1).astype(F32)
    if launch.has_backward:
        loss, *gradients = _with_gradients(launch, inputs, 1 / count, axes)
    else:
        loss, *gradients = launch(chunks.routine(axes), inputs, {"loss": F32})
    mean = jnp.sum(jnp.where(wrong, jnp.nan, loss.base)) / count
    return [View(mean)], [View(jnp.zeros((), x.dtype)), *gradients]


def _mean_backward(
    _launch: Launch, residuals: list[View], dmean: View, **_: object
) -> dict[str, View]:
    like, dx, dw = residuals
    return _finished(like, dx, dw, dmean.base)


_OPERANDS = ("x", "w", "labels")
_each = Operator(
    _NAME, _OPERANDS, _each_forward, _each_backward, constant=("labels",), rows=("x", "labels")
)
_mean = Operator(_NAME, _OPERANDS, _mean_forward, _mean_backward, constant=("labels",))
