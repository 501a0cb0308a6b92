"""Rotary position embeddings."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_aiter import _rope_scaling
from jax_aiter._binding import Kernel, Launch, Operand, Operator, View, compiled
from jax_aiter._binding.checks import (
    F32,
    FLOAT_TYPES,
    I32,
    as_indices,
    require_one_type,
    static_bool,
    static_float,
    static_int,
)

__all__ = ["rope", "rope_qkv", "rope_tables"]


def rope(
    x: Operand,
    cos: Operand,
    sin: Operand,
    positions: Operand | None = None,
    *,
    is_neox: bool = True,
    nope_first: bool = False,
) -> jax.Array:
    """Rotates R features of each head, in float32 and rounded once. Differentiable in x.

    A pair (a, b) becomes (a cos - b sin, b cos + a sin). The other D - R features pass through.

    Args:
        x: [..., T, H, D], bfloat16, float16 or float32.
        cos: [P, R / 2] float32 with R at most D, as from `rope_tables`.
        sin: Like cos.
        positions: int32 or int64, [..., T] or a shape that broadcasts to it; by default 0 to
            T - 1. A position outside the tables makes its token's rotated features NaN.
        is_neox: Pair feature i with i + R / 2. Otherwise pair 2i with 2i + 1.
        nope_first: The features that pass through come first.

    Returns:
        An array like x.

    Raises:
        TypeError: A type is none of those, or a table's gradient is asked for.
        ValueError: The shapes do not fit, or there are no positions and T exceeds P.
    """
    interleaved = not static_bool("rope", "is_neox", is_neox)
    nope_first = static_bool("rope", "nope_first", nope_first)
    positions = None if positions is None else as_indices(positions)
    return _rope(x, cos, sin, positions, interleaved=interleaved, nope_first=nope_first)[0]


def rope_qkv(
    qkv: Operand,
    cos: Operand,
    sin: Operand,
    positions: Operand | None = None,
    *,
    kv_heads: int,
    is_neox: bool = True,
    nope_first: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits a joint projection into `(rope(q), rope(k), v)`. All else is as in `rope`.

    The three gradients are written straight into one array, where those of slices would be padded
    and added. Attention's backward pass then keeps the results alone, and not qkv too.

    Args:
        qkv: [..., T, Hq + 2 * Hk, D]: q's heads, then k's, then v's. A mesh does not split them.
        kv_heads: Hk.

    Returns:
        q as [..., T, Hq, D], and k and v as [..., T, Hk, D].
    """
    q, k, v = _rope_qkv(
        qkv,
        cos,
        sin,
        None if positions is None else as_indices(positions),
        kv_heads=static_int("rope_qkv", "kv_heads", kv_heads, minimum=0),
        interleaved=not static_bool("rope_qkv", "is_neox", is_neox),
        nope_first=static_bool("rope_qkv", "nope_first", nope_first),
    )
    return q, k, v


def rope_tables(
    rotary_dim: int,
    max_positions: int,
    base: float = 10000.0,
    *,
    scaling: Mapping[str, Any] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The cosines and sines of `position * base ** (-2 * i / rotary_dim)`.

    The angles are computed in float64, so the tables are as exact at position 2^20 as at 1.

    Args:
        rotary_dim: R, the even number of features to rotate.
        max_positions: P, the number of rows.
        base: Greater than 1. Hugging Face calls it `rope_theta`.
        scaling: A Hugging Face `rope_scaling` of type linear, llama3 or yarn. Yarn's attention
            factor multiplies both tables.

    Returns:
        `(cos, sin)`, each [P, R / 2] float32.

    Raises:
        TypeError: A size is not an integer, or an argument is traced.
        ValueError: An argument is out of range, or the scaling is of another type or incomplete.
    """
    rotary_dim, max_positions = operator.index(rotary_dim), operator.index(max_positions)
    base = static_float("rope_tables", "base", base)
    if rotary_dim < 0 or rotary_dim % 2 or max_positions < 0 or base <= 1:
        raise ValueError(
            "rope_tables: rotary_dim must be even, neither size negative, and base above 1; "
            f"got rotary_dim {rotary_dim}, max_positions {max_positions}, base {base}"
        )
    exact, amplitude = _rope_scaling.frequencies(rotary_dim, base, scaling)
    rounded = exact.astype(F32)
    terms = np.stack([rounded, (exact - rounded).astype(F32)], axis=-1)
    cos, sin = _tables(terms, rows=max_positions, amplitude=amplitude)
    return cos, sin


def _definition(
    x: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    interleaved: bool,
    nope_first: bool,
    transposed: bool,
    positions: jax.Array | None = None,
) -> dict[str, jax.Array]:
    rows = jnp.arange(x.shape[1])[None] if positions is None else positions
    # An extra row of NaN serves every position outside the tables.
    rows = jnp.where((rows >= 0) & (rows < len(cos)), rows, len(cos))
    cos, sin = (
        jnp.pad(table, ((0, 1), (0, 0)), constant_values=jnp.nan)[rows][:, :, None]
        for table in (cos, -sin if transposed else sin)
    )
    pairs = cos.shape[-1]
    start = x.shape[-1] - 2 * pairs if nope_first else 0
    before, rotary, after = jnp.split(x.astype(F32), [start, start + 2 * pairs], axis=-1)
    a, b = (rotary[..., ::2], rotary[..., 1::2]) if interleaved else jnp.split(rotary, 2, axis=-1)
    rotated = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if interleaved else -2)
    return {"out": jnp.concatenate([before, rotated.reshape(rotary.shape), after], axis=-1)}


def _tables_definition(
    frequencies: jax.Array, amplitude: float, **sizes: int
) -> dict[str, jax.Array]:
    with jax.enable_x64(True):
        exact = frequencies.astype(jnp.float64).sum(axis=-1)
        angles = jnp.outer(jnp.arange(sizes["P"], dtype=jnp.float64), exact)
        cos, sin = amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)
        return {"cos": cos.astype(F32), "sin": sin.astype(F32)}


_TABLE_AXES = dict.fromkeys(("cos", "sin"), "P pairs")
_TABLES = Kernel(
    "rope_tables", {**_TABLE_AXES, "frequencies": "pairs terms"}, _tables_definition, split=()
)
_kernel = functools.partial(
    Kernel,
    "rope",
    {**_TABLE_AXES, "x": "... T H D", "out": "... T H D", "positions": "... T"},
    _definition,
    any_strides=("positions",),
)
_AT_POSITIONS = _kernel(split=("...", "T", "H"))
_FROM_ZERO = _kernel(split=("...", "H"))  # each shard of T would count from zero


@compiled
def _tables(launch: Launch, frequencies: View, *, rows: int, amplitude: float) -> list[jax.Array]:
    outputs = {"cos": F32, "sin": F32}
    tables = launch(
        _TABLES, {"frequencies": frequencies}, outputs, {"P": rows}, amplitude=amplitude
    )
    return [table.base for table in tables]


def _checked_tables(
    name: str, cos: View, sin: View, positions: View | None, **rotated: View
) -> dict[str, View | None]:
    """Checks a call whose one `rotated` operand has the caller's name for it."""
    ((field, x),) = rotated.items()
    require_one_type(name, FLOAT_TYPES, **rotated)
    require_one_type(name, [F32], cos=cos, sin=sin)
    require_one_type(name, [I32], positions=positions)
    shapes = f"got {field} {list(x.shape)}, cos {list(cos.shape)}"
    if x.ndim < 3 or cos.ndim != 2 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"{name}: {field} must be [..., T, H, D] and cos [P, R / 2], R <= D; {shapes}"
        )
    if positions is None and x.shape[-3] > cos.shape[0]:
        raise ValueError(f"{name}: the tables need a row for each of {field}'s T tokens; {shapes}")

    tokens = x.shape[:-2]
    if positions is not None and positions.shape != tokens:
        pairs = zip(reversed(positions.shape), reversed(tokens), strict=False)
        if positions.ndim > len(tokens) or any(given not in (1, wanted) for given, wanted in pairs):
            raise ValueError(
                f"{name}: positions {list(positions.shape)} must broadcast to {field}'s tokens "
                f"{list(tokens)}"
            )
        positions = View(jnp.broadcast_to(positions.to_array(), tokens))
    return {"cos": cos, "sin": sin, "positions": positions}


def _rotate(
    launch: Launch, x: View, tables: Mapping[str, View | None], **options: bool
) -> list[View]:
    kernel = _FROM_ZERO if tables["positions"] is None else _AT_POSITIONS
    return launch(kernel, {"x": x, **tables}, {"out": x.dtype}, **options)


def _forward(
    launch: Launch, x: View, cos: View, sin: View, positions: View | None, **options: bool
) -> tuple[list[View], dict[str, View | None]]:
    tables = _checked_tables("rope", cos, sin, positions, x=x)
    return _rotate(launch, x, tables, transposed=False, **options), tables


def _backward(
    launch: Launch, tables: dict[str, View | None], dout: View, **options: bool
) -> dict[str, View]:
    return {"x": _rotate(launch, dout, tables, transposed=True, **options)[0]}


_rope = Operator(
    "rope",
    ("x", "cos", "sin", "positions"),
    _forward,
    _backward,
    optional=("positions",),
    constant=("cos", "sin", "positions"),
)


def _split_definition(qkv: jax.Array, **rest: Any) -> dict[str, jax.Array]:
    q, k, v = jnp.split(qkv, np.cumsum([rest.pop("Hq"), rest.pop("Hk")]), axis=2)
    q, k = (_definition(x, transposed=False, **rest)["out"] for x in (q, k))
    return {"q": q, "k": k, "v": v}


def _join_definition(
    dq: jax.Array, dk: jax.Array, dv: jax.Array, **rest: Any
) -> dict[str, jax.Array]:
    del rest["H"]
    dq, dk = (_definition(x, transposed=True, **rest)["out"] for x in (dq, dk))
    return {"dqkv": jnp.concatenate([dq, dk, dv.astype(F32)], axis=2)}


@functools.cache
def _qkv_kernel(name: str, has_positions: bool) -> Kernel:
    heads = {"qkv": "H", "q": "Hq", "k": "Hk", "v": "Hk"}
    signature = {d + x: f"... T {axis} D" for x, axis in heads.items() for d in ("", "d")}
    return Kernel(
        name,
        {**_TABLE_AXES, **signature, "positions": "... T"},
        _split_definition if name == "rope_qkv" else _join_definition,
        split=("...", "T") if has_positions else ("...",),
        any_strides=("positions",),
    )


def _split(
    launch: Launch,
    qkv: View,
    cos: View,
    sin: View,
    positions: View | None,
    *,
    kv_heads: int,
    **options: bool,
) -> tuple[list[View], dict[str, View | None]]:
    tables = _checked_tables("rope_qkv", cos, sin, positions, qkv=qkv)
    sizes = {"Hq": qkv.shape[-2] - 2 * kv_heads, "Hk": kv_heads}
    if sizes["Hq"] < 0:
        raise ValueError(
            f"rope_qkv: qkv {list(qkv.shape)} has too few heads for k and v of {kv_heads} each"
        )
    kernel, outputs = _qkv_kernel("rope_qkv", bool(positions)), dict.fromkeys("qkv", qkv.dtype)
    return launch(kernel, {"qkv": qkv, **tables}, outputs, sizes, **options), tables


def _join(
    launch: Launch,
    tables: dict[str, View | None],
    dq: View,
    dk: View,
    dv: View,
    *,
    kv_heads: int,
    **options: bool,
) -> dict[str, View]:
    kernel = _qkv_kernel("rope_qkv_backward", bool(tables["positions"]))
    inputs, sizes = {"dq": dq, "dk": dk, "dv": dv, **tables}, {"H": dq.shape[-2] + 2 * kv_heads}
    return {"qkv": launch(kernel, inputs, {"dqkv": dq.dtype}, sizes, **options)[0]}


_rope_qkv = Operator(
    "rope_qkv",
    ("qkv", "cos", "sin", "positions"),
    _split,
    _join,
    optional=_rope.optional,
    constant=_rope.constant,
)
