"""Checks the arguments that attention's entry points share, and puts them in the C API's terms."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_aiter._attention import dropout
from jax_aiter._attention.operator import attention
from jax_aiter._binding import Operand, View
from jax_aiter._binding.call import Option
from jax_aiter._binding.checks import (
    F32,
    FLOAT_TYPES,
    HALF_TYPES,
    as_indices,
    require_one_type,
    require_shape,
    static_bool,
    static_float,
)
from jax_aiter._binding.settings import read_switch
from jax_aiter._binding.view import Shape, view
from jax_aiter._philox import key_words

SegmentIds: TypeAlias = Operand | Sequence[Operand]
Sides: TypeAlias = tuple[jax.Array, jax.Array]
"""An array for the queries, and one for the keys."""

MAX_HEAD_SIZE = 256
SMALLEST_SOFTCAP = float(np.finfo(np.float32).tiny)


class Band(NamedTuple):
    """How many keys a query sees on either side of its diagonal. None is all of them."""

    left: int | None = None
    right: int | None = None

    def options(self) -> dict[str, Option]:
        spans = {"left_span": self.left, "right_span": self.right or None}
        given = {name: bound + 1 for name, bound in spans.items() if bound is not None}
        return {**given, "causal": True} if self.right == 0 else {**given}


class Options(NamedTuple):
    """The static arguments, but for the band."""

    caller: str
    scale: float | None
    softcap: float
    dropout_rate: float
    deterministic: bool
    return_lse: bool
    tag: str | None
    broadcast_dropout: bool = False

    @staticmethod
    def checked(caller: str, **arguments: Any) -> Options:
        """Takes the first five options in order, under the caller's names for them."""
        scale, softcap, rate, deterministic, return_lse = arguments.items()
        options = Options(
            caller,
            None if scale[1] is None else static_float(caller, *scale),
            static_float(caller, *softcap, minimum=0),
            static_float(caller, *rate),
            static_bool(caller, *deterministic),
            static_bool(caller, *return_lse),
            _checkpoint_tag(),
        )
        if not 0 <= options.dropout_rate < 1:
            raise ValueError(f"{caller}: {rate[0]} must lie in [0, 1), not {rate[1]}")
        if 0 < options.softcap < SMALLEST_SOFTCAP:
            raise ValueError(f"{caller}: softcap is {options.softcap}, too small for float32")
        return options

    def scale_for(self, q: View) -> float:
        return float(q.shape[-1] ** -0.5) if self.scale is None else self.scale


def _checkpoint_tag() -> str | None:
    if not read_switch("JA_MHA_REMAT_CONTEXT", default=True):
        return None
    return os.environ.get("JA_MHA_CONTEXT_CKPT_NAME") or "context"


def check_qkv(
    caller: str, axes: Sequence[str], q: View | None, k: View | None, v: View | None
) -> None:
    """`axes` names those before the heads."""
    if q is None or k is None or v is None:
        raise TypeError(f"{caller}: q, k and v must be arrays, not None")
    require_one_type(caller, HALF_TYPES, q=q, k=k, v=v)
    shapes = f"got q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}"
    if not q.ndim == k.ndim == v.ndim == len(axes) + 2:
        raise ValueError(f"{caller}: q, k and v must be [{', '.join(axes)}, heads, size]; {shapes}")
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"{caller}: q's heads must be a multiple of k's; {shapes}")
    if not all(1 <= x.shape[-1] <= MAX_HEAD_SIZE for x in (q, v)):
        raise ValueError(f"{caller}: head sizes must be from 1 to {MAX_HEAD_SIZE}; {shapes}")
    if (q.shape[:-3], q.shape[-1], v.shape[:-1]) != (k.shape[:-3], k.shape[-1], k.shape[:-1]):
        raise ValueError(
            f"{caller}: k must have q's batch and head size, and v all of k's other axes; {shapes}"
        )


def scores_shape(q: View, k: View) -> Shape:
    return (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])


def broadcastable(caller: str, name: str, x: View, shape: Shape) -> View:
    """The operand with the rank of a shape to which it broadcasts. Nothing is repeated."""
    missing = len(shape) - x.ndim
    if missing < 0 or any(n not in (1, m) for n, m in zip(x.shape, shape[missing:], strict=True)):
        raise ValueError(f"{caller}: {name} {list(x.shape)} must broadcast to {list(shape)}")
    return View(lax.expand_dims(x.base, range(missing)), x.layout)


def integers(caller: str, name: str, x: View, shape: Shape, *, wrap: bool = False) -> jax.Array:
    """The operand as int32. Wider values saturate, or with `wrap` keep their low bits."""
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{caller}: {name} must hold integers, but it is {x.dtype.name}")
    require_shape(caller, name, x, shape)
    return view(x if wrap else as_indices(x)).to_array().astype(np.int32)


def split_segment_ids(caller: str, ids: SegmentIds | None) -> Sequence[Operand | None]:
    """Those of the queries, and those of the keys."""
    if not isinstance(ids, Sequence):
        return ids, ids
    if len(ids) != 2 or ids[0] is None or ids[1] is None:
        raise TypeError(f"{caller}: segment_ids must be an array, or a pair of arrays")
    return ids


def segments_of(
    caller: str, q: View, k: View, query_ids: View | None, key_ids: View | None
) -> Sides | None:
    if query_ids is None or key_ids is None:
        return None
    return (
        integers(caller, "segment_ids of the queries", query_ids, q.shape[:-2], wrap=True),
        integers(caller, "segment_ids of the keys", key_ids, k.shape[:-2], wrap=True),
    )


def ranges_of(starts: jax.Array, lengths: jax.Array) -> jax.Array:
    """[..., 2]. `stack` fails if a `vmap` on an explicit mesh maps only one of the two."""
    is_length = lax.broadcasted_iota(np.int32, (*starts.shape, 2), starts.ndim)
    return starts[..., None] * (1 - is_length) + lengths[..., None] * is_length


def leading_ranges(
    q: View, k: View, query_lengths: jax.Array | None, key_lengths: jax.Array | None
) -> Sides | None:
    """One sequence at the start of each batch entry. A side with no lengths is whole."""
    given = query_lengths if key_lengths is None else key_lengths
    if given is None:
        return None

    def ranges(lengths: jax.Array | None, x: View) -> jax.Array:
        lengths = jnp.full_like(given, x.shape[-3]) if lengths is None else lengths
        return ranges_of(jnp.zeros_like(lengths), lengths)[:, None]

    return ranges(query_lengths, q), ranges(key_lengths, k)


def dropout_seeds(
    options: Options, q: View, k: View, v: View, key: View | None
) -> jax.Array | None:
    """None if there is no dropout."""
    words = None if key is None else key_words(options.caller, "dropout_key", key.base)
    if not options.dropout_rate:
        return None
    if words is None and options.broadcast_dropout:
        raise ValueError(f"{options.caller}: broadcast_dropout needs a dropout_key")
    if words is None:
        warnings.warn(
            f"{options.caller}: with no dropout_key, the dropout mask is a function of q, k and v, "
            "so equal inputs get equal masks; pass dropout_key=jax.random.key(...)",
            stacklevel=1,
        )
        seeds = dropout.seeds_from_inputs(q, k, v)
    elif options.broadcast_dropout:
        seeds = dropout.shared_seeds(words, q)
    else:
        seeds = dropout.seeds_from_key(words, q)
    return seeds if options.tag is None else checkpoint_name(seeds, options.tag)


def attend(
    options: Options,
    q: View,
    k: View,
    v: View,
    band: Band,
    *,
    ranges: Sides | None = None,
    segments: Sides | None = None,
    bias: View | None = None,
    alibi_slopes: View | None = None,
    sinks: View | None = None,
    seeds: jax.Array | None = None,
) -> tuple[jax.Array, ...]:
    """Out, and the lse if it is asked for. `check_qkv` comes first.

    What is off reaches the library as nothing at all, since some options select slower kernels.
    """
    caller, shape = options.caller, scores_shape(q, k)
    per_head = shape[:-2]
    require_one_type(caller, FLOAT_TYPES, bias=bias)
    require_one_type(caller, [F32], alibi_slopes=alibi_slopes)
    require_one_type(caller, [F32], sinks=sinks)
    if bias is not None:
        bias = broadcastable(caller, "bias", bias, shape)
    if alibi_slopes is not None:
        require_shape(caller, "alibi_slopes", alibi_slopes, per_head[-1:], per_head)
        slopes = broadcastable(caller, "alibi_slopes", alibi_slopes, per_head)
        alibi_slopes = lax.stop_gradient(slopes)
    if sinks is not None:
        require_shape(caller, "sinks", sinks, per_head[-1:])
        sinks = broadcastable(caller, "sinks", sinks, per_head)

    static: dict[str, Option] = {"scale": options.scale_for(q), **band.options()}
    if options.softcap:
        static["softcap"] = options.softcap
    if seeds is not None:
        static["dropout_threshold"] = math.floor(255 * (1 - options.dropout_rate))
        static["dropout_scale"] = 1 / (1 - options.dropout_rate)
    return attention(
        q,
        k,
        v,
        *(ranges or (None, None)),
        *(segments or (None, None)),
        bias,
        alibi_slopes,
        sinks,
        seeds,
        return_lse=options.return_lse,
        tag=options.tag,
        deterministic=options.deterministic,
        **static,
    )
