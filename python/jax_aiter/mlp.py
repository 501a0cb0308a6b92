"""A gated MLP as one operator, which keeps less for its backward pass."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_aiter import _dense
from jax_aiter._binding import Kernel, Launch, Operand, Operator, View
from jax_aiter._binding.checks import F32, HALF_TYPES, require_one_type, static_bool

__all__ = ["gated_mlp"]


def gated_mlp(
    x: Operand,
    w_gate: Operand,
    w_up: Operand | None,
    w_down: Operand,
    *,
    keep_hidden: bool = False,
    checkpoint_names: Sequence[str] = (),
) -> jax.Array:
    """`gemm(silu_and_mul(gemm(x, w_gate), gemm(x, w_up)), w_down)`, rounded where that is.

    For a weight stored as [inputs, outputs], pass `view(w).T`. Over a mesh, x's leading axes are
    split, and so is H unless the weights are stacked, at the cost of one all-reduce.

    Args:
        x: [..., K], bfloat16 or float16. The weights have its type.
        w_gate: [H, K]. If `w_up` is None it is [2H, K] and holds both, gate first, which makes x's
            gradient a single product.
        w_up: [H, K], or None.
        w_down: [N, H].
        keep_hidden: The backward pass keeps x and the two projections, [..., 2H] in all. With this
            it also keeps their gated product, which it otherwise makes again.
        checkpoint_names: For the policies of `jax.checkpoint`, a name for x's projection by each of
            `w_gate` and `w_up`, or one for their stack.

    Returns:
        [..., N], of x's type.

    Raises:
        TypeError: The types differ or are not 16-bit floats.
        ValueError: The shapes or the number of names do not fit.
    """
    keep_hidden = static_bool("gated_mlp", "keep_hidden", keep_hidden)
    tags = _tags(checkpoint_names, 1 if w_up is None else 2)
    return _gated_mlp(x, w_gate, w_up, w_down, keep_hidden=keep_hidden, tags=tags)[0]


def _tags(names: object, count: int) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"gated_mlp: checkpoint_names must be a tuple of strings, not {names!r}")
    if len(names) not in (0, count):
        raise ValueError(f"gated_mlp: {len(names)} checkpoint_names, where {count} are needed")
    return tuple(names)


def _rounded_product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, preferred_element_type=F32).astype(a.dtype).astype(F32)


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    hidden: jax.Array = jax.nn.silu(gate) * up
    return hidden


def _definition(x: jax.Array, w_gate: jax.Array, w_up: jax.Array) -> dict[str, jax.Array]:
    gate, up = _rounded_product(x, w_gate.T), _rounded_product(x, w_up.T)
    return {"hidden": _swiglu(gate, up), "gate": gate, "up": up}


def _backward_definition(
    gate: jax.Array, up: jax.Array, dout: jax.Array, w_down: jax.Array
) -> dict[str, jax.Array]:
    hidden, pull = jax.vjp(_swiglu, gate.astype(F32), up.astype(F32))
    dgate, dup = pull(_rounded_product(dout, w_down))
    return {"dgate": dgate, "dup": dup, "hidden": hidden}


_SIGNATURE = {
    **dict.fromkeys(("hidden", "gate", "up", "dgate", "dup"), "... H"),
    **dict.fromkeys(("w_gate", "w_up"), "H K"),
    "x": "... K",
    "dout": "... N",
    "w_down": "N H",
}
_kernel = functools.partial(
    Kernel,
    signature=_SIGNATURE,
    split=("...", "H"),
    any_strides=("x", "w_gate", "w_up", "dout", "w_down"),
    xla_beats_portable=_dense.is_large,
)
_FORWARD = _kernel("gemm_swiglu", definition=_definition, droppable=("gate up",))
_BACKWARD = _kernel("gemm_swiglu_backward", definition=_backward_definition, droppable=("hidden",))


class _Saved(NamedTuple):
    x: View
    weights: list[View]  # w_gate and w_up, or their stack
    w_down: View
    projections: list[View]  # likewise
    hidden: View | None


def _check(x: View, w_gate: View, w_up: View | None, w_down: View) -> None:
    require_one_type("gated_mlp", HALF_TYPES, x=x, w_gate=w_gate, w_up=w_up, w_down=w_down)
    weights = {"w_gate": w_gate} if w_up is None else {"w_gate": w_gate, "w_up": w_up}
    if x.ndim and w_down.ndim == 2:
        wanted = (2 // len(weights) * w_down.shape[1], x.shape[-1])
        if all(w.shape == wanted for w in weights.values()):
            return
    form = "w_gate [2H, K]" if w_up is None else "w_gate [H, K], w_up [H, K]"
    given = {"x": x, **weights, "w_down": w_down}
    raise ValueError(
        f"gated_mlp: the shapes must be x [..., K], {form}, w_down [N, H]; "
        f"got {', '.join(f'{name} {list(each.shape)}' for name, each in given.items())}"
    )


def _halves(arrays: list[View]) -> list[View]:
    """Two arrays, or the halves of the last axis of one."""
    if len(arrays) == 2:
        return arrays
    width = arrays[0].shape[-1] // 2
    return [arrays[0][..., :width], arrays[0][..., width:]]


def _forward(
    launch: Launch,
    x: View,
    w_gate: View,
    w_up: View | None,
    w_down: View,
    *,
    keep_hidden: bool,
    tags: tuple[str, ...],
) -> tuple[list[View], _Saved]:
    _check(x, w_gate, w_up, w_down)
    weights = [w_gate] if w_up is None else [w_gate, w_up]
    of_gate, of_up = (w.T for w in _halves([w.T for w in weights]))
    names = ["gate up"] if w_up is None else ["gate", "up"]
    outputs = dict.fromkeys(["hidden", *names], x.dtype)
    hidden, *projections = launch(_FORWARD, {"x": x, "w_gate": of_gate, "w_up": of_up}, outputs)
    for i, tag in enumerate(tags):
        projections[i] = View(checkpoint_name(projections[i].base, tag), projections[i].layout)
    # Like the gradient of a product's input, this is summed over the devices that split H.
    out = _dense.left_gradient(launch, hidden, w_down.T, hidden)
    return [out], _Saved(x, weights, w_down, projections, hidden if keep_hidden else None)


def _backward(launch: Launch, saved: _Saved, dout: View, **_: object) -> dict[str, View]:
    x, weights, w_down, projections, hidden = saved
    gate, up = _halves(projections)
    names = ["dgate dup"] if len(weights) == 1 else ["dgate", "dup"]
    inputs = {"gate": gate, "up": up, "dout": dout, "w_down": w_down}
    remade, *gradients = launch(_BACKWARD, inputs, dict.fromkeys(["hidden", *names], x.dtype))

    pairs = list(zip(gradients, weights, strict=True))
    dx, *more = (_dense.left_gradient(launch, dz, w, x) for dz, w in pairs)
    dweights = (_dense.right_gradient(launch, dz, x, w.is_transposed) for dz, w in pairs)
    return {
        "w_down": _dense.right_gradient(launch, hidden or remade, dout, not w_down.is_transposed).T,
        "x": View(sum((term.base for term in more), dx.base), dx.layout),
        **dict(zip(("w_gate", "w_up"), dweights, strict=False)),
    }


_gated_mlp = Operator(
    "gated_mlp",
    ("x", "w_gate", "w_up", "w_down"),
    _forward,
    _backward,
    optional=("w_up",),
    rows=("x",),
)
