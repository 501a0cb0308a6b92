"""Attention with FlashAttention's conventions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_aiter._attention import arguments, dropout
from jax_aiter._attention.arguments import Band, Options, SegmentIds, Sides
from jax_aiter._attention.ring import balanced_order, ring_attention
from jax_aiter._binding import Launch, Operand, View, compiled
from jax_aiter._binding.checks import require_shape, static_bool, static_int
from jax_aiter._binding.sharding import shard_as

__all__ = [
    "balanced_order",
    "flash_attn_func",
    "flash_attn_varlen",
    "flash_attn_varlen_raw",
    "ring_attention",
]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def flash_attn_func(
    q: Operand,
    k: Operand,
    v: Operand,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    bias: Operand | None = None,
    alibi_slopes: Operand | None = None,
    deterministic: bool = True,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    cu_seqlens_q: Operand | None = None,
    cu_seqlens_kv: Operand | None = None,
    *,
    dropout_key: jax.Array | None = None,
    softcap: float = 0.0,
    sinks: Operand | None = None,
    segment_ids: SegmentIds | None = None,
) -> tuple[jax.Array, ...]:
    """`softmax(softmax_scale * q @ k.T) @ v` for each head, in memory linear in the lengths.

    Options combine freely. Query i's diagonal is key `p = i + Sk - Sq`; `jax.nn` aligns the other
    corner. A query that sees no key gets out 0, no gradient, and an lse of -inf or its sink.

    Scores and sums are float32. On a GPU the probabilities are rounded to q's type before they
    multiply v. Out and lse carry the checkpoint name "context". Over a mesh, the batch and the
    heads are split.

    Args:
        q: [B, Sq, Hq, D], bfloat16 or float16, with D from 1 to 256.
        k: [B, Sk, Hk, D], of q's type. Query head h reads KV head `h // (Hq // Hk)`.
        v: [B, Sk, Hk, Dv], of q's type, with Dv from 1 to 256.
        dropout_p: In [0, 1). A weight survives if its random byte is at most
            `floor(255 * (1 - dropout_p))`, and is then divided by `1 - dropout_p`.
        softmax_scale: Static and finite; by default `D ** -0.5`.
        causal: A query sees no key after p, whatever the window.
        window_size: `(left, right)`: a query sees the keys from `p - left` to `p + right`. A bound
            of -1, or of Sk or more, is none.
        bias: Added to the scaled and capped scores. A bfloat16, float16 or float32 array that
            broadcasts to [B, Hq, Sq, Sk]; -inf masks. It is differentiable.
        alibi_slopes: float32 [Hq] or [B, Hq]. Key j's score loses `slope * abs(p - j)`. The slopes
            are constants, whose gradient is zero.
        deterministic: The gradients repeat bit for bit. False may be faster.
        return_lse: Also return the log of each row's sum of exponentials. It is differentiable.
        return_attn_probs: Also return dropout's random bytes.
        cu_seqlens_q: Integers [B + 1]: the running sum of the rows' real lengths, which then stand
            for Sq. The rest of a row is padding, and may hold NaN.
        cu_seqlens_kv: The same for the keys.
        dropout_key: A `jax.random.key`. With none, the mask is a function of q, k and v.
        softcap: If it is not 0, a scaled score s becomes `softcap * tanh(s / softcap)`.
        sinks: float32 [Hq]: one more score in each row, with a value of zero. It is differentiable.
        segment_ids: Integers [B, S], or a pair of [B, Sq] and [B, Sk]. Only equal ids meet.

    Returns:
        `(out,)`, then lse and the bytes if they are asked for. Out is [B, Sq, Hq, Dv] of q's type,
        lse float32 [B, Hq, Sq], and the bytes uint8 [B, Hq, Sq, Sk], or [0] with no dropout.

    Raises:
        TypeError: An array has the wrong type, or an option is traced.
        ValueError: The shapes do not fit, or an option is out of range.
    """
    caller = "flash_attn_func"
    return _batched(
        q,
        k,
        v,
        bias,
        alibi_slopes,
        sinks,
        dropout_key,
        cu_seqlens_q,
        cu_seqlens_kv,
        *arguments.split_segment_ids(caller, segment_ids),
        options=Options.checked(
            caller,
            softmax_scale=softmax_scale,
            softcap=softcap,
            dropout_p=dropout_p,
            deterministic=deterministic,
            return_lse=return_lse,
        ),
        window=_window(caller, causal, window_size),
        return_bytes=static_bool(caller, "return_attn_probs", return_attn_probs),
    )


def _accepting_earlier_calls(
    function: Callable[_Parameters, _Result],
) -> Callable[_Parameters, _Result]:
    """Before JAX-AITER had logical offsets, the sixth argument was `max_seqlen_q`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> _Result:
        if len(args) > 5 and (isinstance(args[5], int) or getattr(args[5], "ndim", 1) == 0):
            args = (*args[:5], None, None, *args[5:])
        return function(*args, **kwargs)

    return call


@_accepting_earlier_calls
def flash_attn_varlen(
    q: Operand,
    k: Operand,
    v: Operand,
    cu_seqlens_q: Operand,
    cu_seqlens_k: Operand,
    cu_seqlens_q_logical: Operand | None = None,
    cu_seqlens_k_logical: Operand | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    deterministic: bool = False,
    return_lse: bool = False,
    *,
    dropout_key: jax.Array | None = None,
    softcap: float = 0.0,
    sinks: Operand | None = None,
    alibi_slopes: Operand | None = None,
) -> tuple[jax.Array, ...]:
    """`flash_attn_func` on n sequences that lie one after another. Each has its own diagonal.

    Tokens in no sequence are padding: they may hold NaN, and get out 0 and no gradient. Offsets
    that fall or leave the array give meaningless values, but touch no other memory. If the sixth
    positional argument is an int, the call is read as if the two logical parameters were absent.

    Args:
        q: [Tq, Hq, D], bfloat16 or float16.
        k: [Tk, Hk, D].
        v: [Tk, Hk, Dv].
        cu_seqlens_q: Integers [n + 1], which may be traced. Sequence s starts at entry s.
        cu_seqlens_k: The same for the keys.
        cu_seqlens_q_logical: Integers [n + 1]: the running sum of the real lengths. By default a
            sequence ends where the next starts.
        cu_seqlens_k_logical: The same for the keys.
        max_seqlen_q: A static hint, which no result depends on.
        max_seqlen_k: The same for the keys.
        alibi_slopes: float32 [Hq], or [n, Hq], which costs a launch for each sequence.

    Returns:
        `(out,)` or `(out, lse)`: out is [Tq, Hq, Dv] of q's type, and lse float32 [Hq, Tq].

    Raises:
        TypeError: An array has the wrong type, or an option is traced.
        ValueError: The shapes do not fit, or an option is out of range.
    """
    caller = "flash_attn_varlen"
    static_int(caller, "max_seqlen_q", max_seqlen_q, minimum=0)
    static_int(caller, "max_seqlen_k", max_seqlen_k, minimum=0)
    return _packed(
        q,
        k,
        v,
        alibi_slopes,
        sinks,
        dropout_key,
        cu_seqlens_q,
        cu_seqlens_k,
        cu_seqlens_q_logical,
        cu_seqlens_k_logical,
        options=Options.checked(
            caller,
            softmax_scale=softmax_scale,
            softcap=softcap,
            dropout_p=dropout_p,
            deterministic=deterministic,
            return_lse=return_lse,
        ),
        window=_window(caller, causal, window_size),
    )


@_accepting_earlier_calls
def flash_attn_varlen_raw(
    q: Operand,
    k: Operand,
    v: Operand,
    cu_seqlens_q: Operand,
    cu_seqlens_k: Operand,
    cu_seqlens_q_logical: Operand | None,
    cu_seqlens_k_logical: Operand | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    *,
    dropout_key: jax.Array | None = None,
    softcap: float = 0.0,
    sinks: Operand | None = None,
) -> jax.Array:
    """The output of `flash_attn_varlen` as a bare array, which MaxText calls in a `shard_map`."""
    offsets = (cu_seqlens_q, cu_seqlens_k, cu_seqlens_q_logical, cu_seqlens_k_logical)
    (out,) = flash_attn_varlen(
        q,
        k,
        v,
        *offsets,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        dropout_key=dropout_key,
        softcap=softcap,
        sinks=sinks,
    )
    return out


def _window(caller: str, causal: bool, window_size: Sequence[int]) -> tuple[int, int]:
    if not isinstance(window_size, Sequence) or len(window_size) != 2:
        raise TypeError(f"{caller}: window_size must be a pair (left, right), not {window_size!r}")
    left, right = (static_int(caller, "window_size", bound, minimum=-1) for bound in window_size)
    return left, 0 if static_bool(caller, "causal", causal) else right


def _band(window: tuple[int, int], k: View) -> Band:
    return Band(*(bound if 0 <= bound < k.shape[-3] else None for bound in window))


def _steps(offsets: jax.Array) -> jax.Array:
    """By a gather, since devices that split a slice of an array would exchange its edges."""
    whole = shard_as(offsets, jax.typeof(offsets).sharding.update(spec=PartitionSpec(None)))
    index = jnp.arange(len(offsets) - 1, dtype=np.int32)
    return whole[index + 1] - whole[index]


@compiled
def _batched(
    launch: Launch,
    q: View,
    k: View,
    v: View,
    bias: View | None,
    alibi_slopes: View | None,
    sinks: View | None,
    dropout_key: View | None,
    query_offsets: View | None,
    key_offsets: View | None,
    query_ids: View | None,
    key_ids: View | None,
    *,
    options: Options,
    window: tuple[int, int],
    return_bytes: bool,
) -> Sequence[jax.Array]:
    arguments.check_qkv(options.caller, ("batch", "length"), q, k, v)
    batch, _, queries, keys = arguments.scores_shape(q, k)

    def lengths(name: str, offsets: View | None) -> jax.Array | None:
        if offsets is None:
            return None
        return _steps(arguments.integers(options.caller, name, offsets, (batch + 1,)))

    seeds = arguments.dropout_seeds(options, q, k, v, dropout_key)
    results = arguments.attend(
        options,
        q,
        k,
        v,
        _band(window, k),
        ranges=arguments.leading_ranges(
            q, k, lengths("cu_seqlens_q", query_offsets), lengths("cu_seqlens_kv", key_offsets)
        ),
        segments=arguments.segments_of(options.caller, q, k, query_ids, key_ids),
        bias=bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        seeds=seeds,
    )
    if not return_bytes:
        return results
    if seeds is None:
        return (*results, jnp.zeros(0, np.uint8))
    return (*results, dropout.draw_bytes(launch, seeds, queries, keys))


@compiled
def _packed(
    _launch: Launch,
    q: View,
    k: View,
    v: View,
    alibi_slopes: View | None,
    sinks: View | None,
    dropout_key: View | None,
    *offsets: View | None,
    options: Options,
    window: tuple[int, int],
) -> Sequence[jax.Array]:
    arguments.check_qkv(options.caller, ("tokens",), q, k, v)
    ranges = _packed_ranges(options.caller, *offsets)
    seeds = arguments.dropout_seeds(options, q, k, v, dropout_key)

    def attend(ranges: Sides, slopes: View | None) -> tuple[jax.Array, ...]:
        band = _band(window, k)
        return arguments.attend(
            options, q, k, v, band, ranges=ranges, alibi_slopes=slopes, sinks=sinks, seeds=seeds
        )

    if alibi_slopes is None or alibi_slopes.ndim == 1:
        return attend(ranges, alibi_slopes)
    shapes = [(q.shape[1],), (len(ranges[0]), q.shape[1])]
    require_shape(options.caller, "alibi_slopes", alibi_slopes, *shapes)
    return _one_by_one(attend, ranges, alibi_slopes.to_array())


def _packed_ranges(caller: str, *offsets: View | None) -> Sides:
    query_starts, key_starts, query_sums, key_sums = offsets
    if query_starts is None or key_starts is None:
        raise TypeError(f"{caller}: cu_seqlens_q and cu_seqlens_k must be arrays, not None")
    shape = query_starts.shape
    if len(shape) != 1 or shape == (0,):
        raise ValueError(f"{caller}: cu_seqlens_q must be [sequences + 1], not {list(shape)}")

    def ranges(name: str, starts: View, sums: View | None) -> jax.Array:
        physical = arguments.integers(caller, name, starts, shape)
        logical = arguments.integers(caller, f"{name}_logical", sums or starts, shape)
        return arguments.ranges_of(View(physical)[:-1].to_array(), _steps(logical))

    return (
        ranges("cu_seqlens_q", query_starts, query_sums),
        ranges("cu_seqlens_k", key_starts, key_sums),
    )


def _one_by_one(
    attend: Callable[[Sides, View], tuple[jax.Array, ...]], ranges: Sides, slopes: jax.Array
) -> tuple[jax.Array, ...]:
    """Serves slopes that differ between sequences, since a kernel has one for each head."""

    @jax.checkpoint  # or every step would keep an output of full length
    def step(
        results: tuple[jax.Array, ...], sequence: tuple[Sides, jax.Array]
    ) -> tuple[tuple[jax.Array, ...], None]:
        (query_range, key_range), own_slopes = sequence
        own = attend((query_range[None], key_range[None]), View(own_slopes))
        offset = jnp.arange(len(own[0]), dtype=np.int32) - query_range[0]
        inside = (offset >= 0) & (offset < query_range[1])
        masks = (inside[:, None, None], inside[None])  # for out and for lse
        return tuple(map(jnp.where, masks, own, results)), None

    # What an empty sequence leaves, made from every operand so that it has the steps' type.
    padding = attend((0 * ranges[0][:1], 0 * ranges[1][:1]), View(slopes.sum(axis=0)))
    return jax.lax.scan(step, padding, (ranges, slopes))[0]
