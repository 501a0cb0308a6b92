"""The calls that are checked. Between them they reach every operator of the library.

Their sizes span several of any family's tiles, end within one, and go round a pipeline's stages
more than once. Only a full chip makes copies arrive late, so a GPU also gets products that fill it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jax_aiter import (
    elementwise,
    gemm,
    gemm_fp4,
    kv_cache,
    mha,
    mlp,
    moe,
    ops,
    quant,
    rmsnorm,
    rope,
)
from jax_aiter.activation import dropout, gelu_and_mul, silu_and_mul, softmax
from jax_aiter.layernorm import layer_norm
from jax_aiter.loss import linear_cross_entropy
from jax_aiter.mla import mla_decode_fwd
from jax_aiter.paged_attention import paged_attention

Draw = Callable[[np.random.Generator], npt.NDArray[Any]]

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
E4M3, E5M2, E4M3_FNUZ = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz
M, N, K = 384, 320, 1024
TOKENS = 600

# Bounds on an element's error, as a share of its own size plus the typical one.
EXACT, ROUNDED, SUMMED = 0.0, 2.0**-6, 2.0**-4


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    function: Callable[..., Any]
    inputs: tuple[Draw, ...]
    tolerance: float = ROUNDED
    gradients: int = 0  # of this many inputs, from the first on
    needs_gpu: bool = False


def normal(*shape: int, dtype: Any = BF16) -> Draw:
    """On a grid, so that the short sums of a Hadamard rotation are exact in any order."""
    return lambda rng: (np.rint(256 * rng.standard_normal(shape)) / 256).astype(dtype)


def _scales(*shape: int) -> Draw:
    return lambda rng: rng.uniform(0.5, 2, shape).astype(F32)


def _codes(*shape: int, low: int = 0, high: int = 256, dtype: Any = np.uint8) -> Draw:
    return lambda rng: rng.integers(low, high, shape).astype(dtype)


def _mxfp4(rows: int) -> tuple[Draw, Draw]:
    return _codes(rows, K // 2), _codes(rows, K // 32, low=125, high=130)


def _qkv(size: int, dtype: Any = BF16, tokens: int = TOKENS) -> tuple[Draw, ...]:
    return tuple(normal(1, tokens, heads, size, dtype=dtype) for heads in (2, 1, 1))


def _attention(name: str, inputs: tuple[Draw, ...], **options: Any) -> Check:
    function = functools.partial(mha.flash_attn_func, **options)
    return Check(f"attention, {name}", function, inputs, SUMMED, gradients=3)


def _packed_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
    offsets = jnp.array([0, 37, 400, TOKENS])
    return mha.flash_attn_varlen(
        q[0], k[0], v[0], offsets, offsets, max_seqlen_q=363, max_seqlen_k=363, causal=True
    )


def _general_attention(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array) -> Any:
    key = jax.random.key(0)
    return mha.flash_attn_func(
        q, k, v, 0.25, bias=bias, dropout_key=key, softcap=20.0, return_attn_probs=True
    )


def _given(*values: int) -> Draw:
    return lambda _: np.array(values, np.int32)


def _paged(name: str, queries: int, size: int, cache: Any, **options: Any) -> Check:
    """One sequence is long enough to be split. Some ids of pages are invalid."""
    caches = [normal(40, 16, 2, size, dtype=cache)] * 2
    tables = (_codes(3, 80, high=42, dtype=np.int32), _given(1270, 37, TOKENS))
    function = functools.partial(paged_attention, **options)
    inputs = (normal(3, queries, 8, size), *caches, *tables)
    return Check(f"paged_attention, {name}", function, inputs, SUMMED)


def _mla(heads: int, queries: int) -> Check:
    offsets = (_given(0, queries, 2 * queries), _given(0, 17, 19))
    pages = (_codes(19, high=8, dtype=np.int32), _given(50, 7))
    function = functools.partial(mla_decode_fwd, sm_scale=0.07, max_seqlen_q=queries)
    inputs = (normal(2 * queries, heads, 576), normal(8, 64, 1, 576), *offsets, *pages)
    return Check(f"mla, {heads} heads", function, inputs, SUMMED)


def _gemm_with_terms(a: jax.Array, b: jax.Array, c: jax.Array, bias: jax.Array) -> jax.Array:
    return gemm.gemm(a, b, c, alpha=0.05, beta=-2, bias=bias)


def _gated_mlp(x: jax.Array, w_in: jax.Array, w_down: jax.Array) -> jax.Array:
    return mlp.gated_mlp(x / K**0.5, w_in, None, w_down)


def _rope_qkv(qkv: jax.Array) -> jax.Array:
    parts = rope.rope_qkv(qkv, *rope.rope_tables(128, TOKENS), kv_heads=1)
    return jnp.concatenate(parts, axis=-2)


def _rope(x: jax.Array) -> jax.Array:
    return rope.rope(x, *rope.rope_tables(128, TOKENS))


def _fp8_round_trip(x: jax.Array) -> Any:
    q, scale = quant.quantize(x, E4M3, block=(1, 128))
    return q, scale, quant.dequantize(q, scale, BF16, block=(1, 128))


def _gemm_a8w8(draw: Callable[..., Draw], name: str) -> Check:
    inputs = (draw(M, K), draw(N, K), _scales(M, 1), _scales(N, 1))
    return Check(f"gemm_a8w8, {name}", gemm.gemm_a8w8, inputs)


def _gemm_a4w4(a: jax.Array, a_scale: jax.Array, b: jax.Array, b_scale: jax.Array) -> jax.Array:
    return gemm_fp4.gemm_a4w4(a, b, a_scale, b_scale)


def _gemm_fp4(a: jax.Array, b: jax.Array) -> jax.Array:
    rows, row_scale = ops.cast_mxfp4(a, shuffle_fp4=False)
    weights, weight_scale = ops.cast_mxfp4(b, shuffle_fp4=True)
    return gemm_fp4.gemm_fp4(rows, weights, row_scale, weight_scale)


def _write_caches(tokens: jax.Array, cache: jax.Array, fp8: jax.Array, slots: jax.Array) -> Any:
    """Slots and pages repeat, and some lie outside the cache."""
    keys, values = tokens[:, :1], tokens[:, 1:]
    return (
        kv_cache.reshape_and_cache(keys, values, cache, cache, slots),
        kv_cache.concat_and_cache_mla(keys[:, 0], values[:, 0, :64], fp8, slots, scale=0.01),
        kv_cache.copy_blocks(cache, slots[:30] // 16, slots[30:60] // 16),
    )


def _grouped_gemm(a: jax.Array, b: jax.Array) -> jax.Array:
    return gemm.grouped_gemm(a, b, jnp.array([200, 0, 1, 150], np.int32))


def _routed(x: jax.Array, w1: jax.Array, w2: jax.Array, logits: jax.Array, **options: Any) -> Any:
    weights, ids = moe.fused_topk(logits, 2)
    return moe.fused_moe(x, w1, w2, weights, ids, **options), ids


def _biased_experts(*inputs: jax.Array) -> Any:
    return _routed(*inputs[:4], bias1=inputs[4], bias2=inputs[5], activation="gelu")


def _quantized_experts(*inputs: jax.Array) -> Any:
    return _routed(*inputs[:4], w1_scale=inputs[4], w2_scale=inputs[5])


def _experts(w1: Draw, w2: Draw, *rest: Draw) -> tuple[Draw, ...]:
    """Four of them, for tokens of 256."""
    return normal(300, 256), w1, w2, normal(300, 4, dtype=F32), *rest


_ROWS = normal(70, 4096)
_FACTORS = (normal(M, K), normal(N, K))
_DEEP = (normal(288, 8192), normal(96, 8192))
_LARGE = (normal(4096, K), normal(4608, K))

CHECKS = (
    Check("silu_and_mul", silu_and_mul, (_ROWS,), gradients=1),
    Check("gelu_and_mul", gelu_and_mul, (_ROWS,), gradients=1),
    Check("dropout", lambda x: dropout(x, 0.25, jax.random.key(1)), (_ROWS,), EXACT, gradients=1),
    Check("elementwise", elementwise.mul, (_ROWS, normal(4096)), gradients=2),
    Check("rms_norm", rmsnorm.rms_norm_with_add, (_ROWS, _ROWS, normal(4096)), gradients=3),
    Check("layer_norm", layer_norm, (_ROWS, normal(4096), normal(4096)), gradients=3),
    Check("softmax", softmax, (normal(3, 70000),), gradients=1),
    Check(
        "gated_mlp", _gated_mlp, (normal(M, K), normal(2 * N, K), normal(K, N)), SUMMED, gradients=3
    ),
    Check("rope_qkv", _rope_qkv, (normal(1, TOKENS, 4, 128),), gradients=1),
    Check("rope", _rope, (normal(1, TOKENS, 4, 128),), gradients=1),
    Check(
        "linear_cross_entropy",
        lambda x, w, labels: linear_cross_entropy(x / 8, w, labels),
        (normal(200, 64), normal(4104, 64), _codes(200, high=4104, dtype=np.int32)),
        SUMMED,
        gradients=2,
    ),
    Check(
        "linear_cross_entropy, f32",
        linear_cross_entropy,
        (normal(9, 8, dtype=F32), normal(264, 8, dtype=F32), _codes(9, high=264, dtype=np.int32)),
        SUMMED,
        gradients=2,
    ),
    Check("gemm, bf16", gemm.gemm, _FACTORS, gradients=2),
    Check(
        "gemm, f16 and odd sizes",
        gemm.gemm,
        (normal(131, 261, dtype=F16), normal(259, 261, dtype=F16)),
        gradients=2,
    ),
    Check("gemm, deep", gemm.gemm, _DEEP),
    Check("gemm, a few rows", gemm.gemm, (normal(9, K), normal(N, K)), gradients=1),
    Check("gemm, c and bias", _gemm_with_terms, (*_FACTORS, normal(M, N), normal(N)), gradients=2),
    Check("gemm, a batch", gemm.gemm, (normal(3, 40, 136), normal(3, 200, 136)), gradients=2),
    Check("gemm, a full chip", gemm.gemm, _LARGE, needs_gpu=True),
    Check("grouped_gemm", _grouped_gemm, (normal(M, K), normal(4, N, K)), gradients=2),
    Check(
        "fused_topk and fused_moe",
        _biased_experts,
        _experts(normal(4, 384, 256), normal(4, 256, 192), normal(4, 384), normal(4, 256)),
        SUMMED,
        gradients=6,
    ),
    Check(
        "fused_moe, FP8",
        _quantized_experts,
        _experts(
            normal(4, 384, 256, dtype=E4M3),
            normal(4, 256, 192, dtype=E4M3),
            _scales(4, 3, 2),
            _scales(4, 2, 2),
        ),
        SUMMED,
    ),
    Check(
        "fused_moe, MXFP4",
        _quantized_experts,
        _experts(
            _codes(4, 384, 128),
            _codes(4, 256, 96),
            _codes(4, 384, 8, low=121, high=124),
            _codes(4, 256, 6, low=125, high=130),
        ),
        SUMMED,
    ),
    _attention("causal", _qkv(128), causal=True),
    _attention("f16 with dq by atomics", _qkv(128, F16), deterministic=False),
    _attention("head size 64 in a window", _qkv(64, F16), causal=True, window_size=(200, 0)),
    _attention("head size 256", _qkv(256, tokens=200)),
    Check("attention, packed", _packed_attention, _qkv(128), SUMMED, gradients=3),
    Check(
        "attention, bias and dropout",
        _general_attention,
        (*_qkv(64, tokens=200), normal(200, 200)),
        SUMMED,
        gradients=4,
    ),
    Check(
        "kv_cache",
        _write_caches,
        (
            normal(TOKENS, 2, 128),
            normal(40, 16, 1, 128),
            normal(40, 16, 1, 192, dtype=E4M3),
            _codes(TOKENS, low=-20, high=660, dtype=np.int32),
        ),
        EXACT,
    ),
    _paged("decoding", 1, 128, BF16),
    _paged("fp8 in a window", 5, 64, E4M3, k_scale=0.5, v_scale=2.0, sliding_window=200),
    _mla(heads=16, queries=1),
    _mla(heads=128, queries=2),
    Check("quantize and dequantize", _fp8_round_trip, (_ROWS,)),
    Check(
        "rms_norm_quant",
        functools.partial(rmsnorm.rms_norm_quant, dtype=jnp.int8),
        (_ROWS, _scales(4096)),
        SUMMED,  # a value near a tie may go either way
    ),
    _gemm_a8w8(functools.partial(_codes, low=-127, high=128, dtype=np.int8), "int8"),
    _gemm_a8w8(functools.partial(normal, dtype=E4M3), "e4m3fn"),
    _gemm_a8w8(functools.partial(normal, dtype=E5M2), "e5m2"),
    _gemm_a8w8(functools.partial(normal, dtype=E4M3_FNUZ), "e4m3fnuz"),
    Check("gemm_fp8_bf16", gemm.gemm_fp8_bf16, _FACTORS, SUMMED, gradients=2),
    Check(
        "cast_mxfp4_dual",
        functools.partial(ops.cast_mxfp4_dual, shuffle_fp4=True, use_hadamard_col=True),
        (normal(M, K),),
        EXACT,
    ),
    Check("mxfp4_to_bf16", gemm_fp4.mxfp4_to_bf16, _mxfp4(M), EXACT),
    Check("gemm_fp4", _gemm_fp4, _FACTORS),
    Check("gemm_fp4, deep", _gemm_fp4, _DEEP),
    Check("gemm_fp4, a full chip", _gemm_fp4, _LARGE, needs_gpu=True),
    Check("gemm_a4w4", _gemm_a4w4, (*_mxfp4(M), *_mxfp4(N))),
    Check("gemm_a16w4", gemm_fp4.gemm_a16w4, (normal(40, K), *_mxfp4(N))),
    Check("gemm_fp4_bf16", gemm_fp4.gemm_fp4_bf16, _FACTORS, gradients=2),
)
