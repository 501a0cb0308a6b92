"""Wrong shapes, types and options raise while tracing, with the offending values in the text."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_aiter.activation import dropout, gelu_and_mul, silu_and_mul, softmax
from jax_aiter.elementwise import add, mul, sigmoid
from jax_aiter.gemm import gemm
from jax_aiter.layernorm import layer_norm, layer_norm_with_add
from jax_aiter.mha import flash_attn_func, flash_attn_varlen
from jax_aiter.mlp import gated_mlp
from jax_aiter.nn import dot_product_attention
from jax_aiter.rmsnorm import rms_norm, rms_norm_with_add
from jax_aiter.rope import rope, rope_qkv, rope_tables
from support import families
from support.cases import BF16, F16, F32


def ones(*shape, dtype=BF16):
    return np.ones(shape, dtype)


Q, TABLE, X = ones(2, 4, 6, 8), ones(4, 4, dtype=F32), ones(3, 8)
OFFSETS, IDS = np.int32([0, 1, 4]), ones(2, 4, dtype=np.int32)


def attend(k=Q, v=None, **options):
    return flash_attn_func(Q, k, k if v is None else v, **options)


def packed(*offsets, **options):
    return flash_attn_varlen(Q[0], Q[0], Q[0], *offsets or (OFFSETS, OFFSETS), **options)


def like_jax(**options):
    return dot_product_attention(Q, Q, Q, **options)


def scaled(**scaling):
    return rope_tables(8, 4, scaling=scaling)


WRONG_VALUES = [
    (lambda: gemm(X, ones(5, 7)), r"a \[..., K\], b \[N, K\]; got a \[3, 8\], b \[5, 7\]"),
    (lambda: gemm(X, ones(8)), r"b \[8\]"),
    (lambda: gemm(X, ones(3, 5, 8)), r"b \[3, 5, 8\]"),
    (lambda: gemm(ones(), X), r"a \[\]"),
    (lambda: gemm(ones(2, 4, 8), ones(3, 5, 8)), r"batch must be .*; got a \[2, 4, 8\], b \[3, 5"),
    (lambda: gemm(Q, Q, alpha=2), r"b \[N, K\]; got a \[2, 4, 6, 8\]"),
    (lambda: gemm(X, X, ones(3)), r"c has shape \[3\], but must have \[3, 3\]"),
    (lambda: gemm(X, X, X, beta=0), r"c has shape \[3, 8\]"),
    (lambda: gemm(X, X, bias=ones(1, 3)), r"bias has shape \[1, 3\], but must have \[3\]"),
    (lambda: gemm(X, X, beta=0.5), "beta is 0.5, but there is no c"),
    (lambda: gemm(X, X, alpha=np.inf), "alpha must be finite"),
    (lambda: rms_norm(X, ones(7)), r"gamma \[7\]"),
    (lambda: rms_norm(X, ones(1, 8)), r"gamma \[1, 8\]"),
    (lambda: rms_norm(X, ones(8), -1e-6), "epsilon must be finite in float32 and at least 0"),
    (lambda: rms_norm(X, ones(8), np.nan), "epsilon"),
    (lambda: rms_norm_with_add(X, ones(1, 8), ones(8)), r"residual \[1, 8\]"),
    (lambda: rms_norm_with_add(X, ones(8), ones(8)), r"residual \[8\]"),
    (lambda: layer_norm(X, ones(8), ones(7)), r"beta \[7\]"),
    (lambda: layer_norm(X, ones(8), ones(8), -1.0), "epsilon must be finite"),
    (lambda: layer_norm_with_add(X, ones(8), ones(8), ones(8)), r"residual \[8\]"),
    (lambda: softmax(ones()), r"x \[\]"),
    (lambda: silu_and_mul(X, ones(3, 1)), r"up \[3, 1\]"),
    (lambda: silu_and_mul(ones(3, 7)), r"2D\], not \[3, 7\]"),
    (lambda: silu_and_mul(ones()), r"not \[\]"),
    (lambda: gelu_and_mul(ones(3, 7)), r"gelu_and_mul: a lone array"),
    (lambda: dropout(X, 1.5, jax.random.key(0)), "from 0 to 1, not 1.5"),
    (lambda: dropout(X, -0.1, jax.random.key(0)), "from 0 to 1, not -0.1"),
    (lambda: add(X, ones(7)), r"add: x \[3, 8\] and y \[7\] do not broadcast"),
    (lambda: flash_attn_func(Q[0], Q[0], Q[0]), "batch, length, heads, size"),
    (lambda: attend(ones(2, 4, 4, 8)), "multiple of k's"),
    (lambda: attend(ones(2, 4, 0, 8)), "multiple of k's"),
    (lambda: attend(ones(1, 4, 6, 8)), r"k \[1, 4, 6, 8\]"),
    (lambda: attend(ones(2, 4, 6, 16)), r"k \[2, 4, 6, 16\]"),
    (lambda: attend(v=ones(2, 5, 6, 8)), r"v \[2, 5, 6, 8\]"),
    (lambda: attend(v=ones(2, 4, 6, 257)), "from 1 to 256"),
    (lambda: attend(v=ones(2, 4, 6, 0)), "from 1 to 256"),
    (lambda: attend(softmax_scale=1e39), "softmax_scale must be finite"),
    (lambda: attend(dropout_p=1.0), r"dropout_p must lie in \[0, 1\)"),
    (lambda: attend(dropout_p=-0.1), r"dropout_p must lie in \[0, 1\)"),
    (lambda: attend(window_size=(-2, 0)), "window_size must be at least -1, not -2"),
    (lambda: attend(softcap=-1.0), "softcap must be finite in float32 and at least 0"),
    (lambda: attend(softcap=1e-50), "too small for float32"),
    (lambda: attend(bias=ones(4, 5)), r"bias \[4, 5\] must broadcast to \[2, 6, 4, 4\]"),
    (lambda: attend(bias=ones(1, 2, 6, 4, 4)), "must broadcast"),
    (lambda: attend(alibi_slopes=ones(2, dtype=F32)), r"\[2\], but must have \[6\] or \[2, 6\]"),
    (lambda: attend(sinks=ones(2, 6, dtype=F32)), r"sinks has shape \[2, 6\], but must have \[6\]"),
    (lambda: attend(Q[:, :3], segment_ids=IDS), r"of the keys .* must have \[2, 3\]"),
    (lambda: attend(cu_seqlens_kv=OFFSETS[1:]), r"cu_seqlens_kv .* must have \[3\]"),
    (lambda: flash_attn_varlen(Q, Q, Q, OFFSETS, OFFSETS), "tokens, heads, size"),
    (lambda: packed(OFFSETS[:0], OFFSETS[:0]), r"cu_seqlens_q must be \[sequences \+ 1\]"),
    (lambda: packed(OFFSETS, OFFSETS[1:]), r"cu_seqlens_k .* must have \[3\]"),
    (lambda: packed(OFFSETS, OFFSETS, OFFSETS[1:]), "cu_seqlens_q_logical has shape"),
    (lambda: packed(max_seqlen_k=-1), "max_seqlen_k must be at least 0"),
    (
        lambda: packed(alibi_slopes=ones(3, 6, dtype=F32)),
        r"\[3, 6\], but must have \[6\] or \[2, 6\]",
    ),
    (lambda: like_jax(mask=ones(3, 4, dtype=bool)), r"mask \[3, 4\] must broadcast"),
    (lambda: like_jax(local_window_size=(1, -1)), "local_window_size must be at least 0"),
    (lambda: like_jax(query_seq_lengths=OFFSETS), r"query_seq_lengths .* must have \[2\]"),
    (lambda: like_jax(dropout_rate=1), "dropout_rate must lie in"),
    (lambda: rope(X, TABLE, TABLE), r"got x \[3, 8\]"),
    (lambda: rope(Q[..., :7], TABLE, TABLE), "R <= D"),
    (lambda: rope(Q, TABLE[:3], TABLE[:3]), "a row for each"),
    (lambda: rope(Q, TABLE, TABLE[:, :2]), r"sin \[4, 2\]"),
    (lambda: rope(Q, TABLE, TABLE, ones(3, 4, dtype=np.int32)), r"\[3, 4\] must broadcast"),
    (lambda: rope_qkv(Q, TABLE, TABLE, kv_heads=4), "too few heads for k and v of 4 each"),
    (lambda: rope_qkv(Q, TABLE, TABLE, kv_heads=-1), "kv_heads"),
    (lambda: rope_qkv(X, TABLE, TABLE, kv_heads=1), r"got qkv \[3, 8\]"),
    (lambda: gated_mlp(X, X, X, X.T, checkpoint_names=["gate"]), "1 checkpoint_names, where 2"),
    (lambda: gated_mlp(X, X, X, X), r"w_up \[3, 8\], w_down \[3, 8\]"),
    (lambda: gated_mlp(X, X, None, X.T), r"w_gate \[2H, K\], .*; got x \[3, 8\], w_gate \[3, 8\]"),
    (lambda: rope_tables(7, 4), "rotary_dim 7"),
    (lambda: rope_tables(8, -1), "max_positions -1"),
    (lambda: rope_tables(8, 4, 0.0), "base 0.0"),
    (lambda: scaled(rope_type="dynamic", factor=2), "not 'dynamic'"),
    (lambda: scaled(factor=2), "not None"),
    (lambda: scaled(rope_type="linear", factor=0), r"positive factor, from 2\^-40 to 2\^40, not 0"),
    (lambda: scaled(rope_type="llama3", factor=8), "positive low_freq_factor"),
    (lambda: scaled(rope_type="default", rope_theta=5e5), "rope_theta 500000"),
]
WRONG_TYPES = [
    (lambda: gemm(TABLE, TABLE), "a is float32"),
    (lambda: gemm(X, X.astype(F16)), "a is bfloat16, b is float16"),
    (lambda: gemm(X, X, out_dtype=F16), "out_dtype must be bfloat16 or float32, not float16"),
    (lambda: gemm(X, None), "b must be an array"),
    (lambda: gemm(X, None, alpha=2), "b must be an array"),
    (lambda: gemm(X, X, ones(3, 3, dtype=F32)), "c is float32"),
    (lambda: gemm(X, X, bias=ones(3, dtype=F16)), "bias is float16"),
    (lambda: gemm(X, X, alpha=2, out_dtype=F16), "out_dtype must be bfloat16 or float32"),
    (lambda: jax.jit(lambda alpha: gemm(X, X, alpha=alpha))(2.0), "alpha is static"),
    (lambda: gemm([[1.0]], X), "array, not list"),
    (lambda: rms_norm(X.astype(np.int32), ones(8)), "x is int32"),
    (lambda: rms_norm(X, ones(8, dtype=np.int8)), "gamma is int8"),
    (lambda: rms_norm(X, ones(8), "1e-6"), "epsilon must be a scalar"),
    (lambda: jax.jit(rms_norm)(X, ones(8), 1e-6), "epsilon is static"),
    (lambda: rms_norm_with_add(X, X.astype(F32), ones(8)), "residual is float32"),
    (lambda: rms_norm_with_add(X, None, ones(8)), "residual is None"),
    (lambda: rms_norm(X, ones(8), gemma_norm=2), "gemma_norm must be True or False"),
    (lambda: layer_norm(X, ones(8), ones(8, dtype=np.int8)), "beta is int8"),
    (lambda: layer_norm(X, ones(8), None), "beta must be an array"),
    (lambda: layer_norm_with_add(X, None, ones(8), ones(8)), "residual is None"),
    (lambda: softmax(X.astype(np.int32)), "x is int32"),
    (lambda: silu_and_mul(X, X.astype(F32)), "up is float32"),
    (lambda: gelu_and_mul(X, approximate="tanh"), "approximate must be"),
    (lambda: dropout(X, 0.1, 7), "key must be one jax.random.key, not 7"),
    (lambda: dropout(X, 0.1, jax.random.split(jax.random.key(0))), r"one jax.random.key.*\[2\]"),
    (lambda: jax.jit(dropout)(X, 0.1, jax.random.key(0)), "rate is static"),
    (lambda: mul(X, X.astype(F32)), "y is float32"),
    (lambda: mul(X, None), "y must be an array, not None"),
    (lambda: sigmoid(X.astype(np.int32)), "x is int32"),
    (lambda: flash_attn_func(*[Q.astype(F32)] * 3), "q is float32"),
    (lambda: attend(v=Q.astype(F16)), "v is float16"),
    (lambda: attend(causal=0.5), "causal must be True or False"),
    (lambda: jax.jit(lambda flag: attend(causal=flag))(True), "causal is static"),
    (lambda: flash_attn_func(Q, None, Q), "must be arrays, not None"),
    (lambda: attend(window_size=3), "window_size must be a pair"),
    (lambda: attend(window_size=(1.5, 0)), "window_size takes integers"),
    (lambda: jax.jit(lambda n: attend(window_size=(n, 0)))(1), "window_size is static"),
    (lambda: attend(bias=ones(4, 4, dtype=bool)), "bias is bool"),
    (lambda: attend(alibi_slopes=ones(6)), "alibi_slopes is bfloat16"),
    (lambda: attend(sinks=ones(6)), "sinks is bfloat16"),
    (lambda: attend(segment_ids=ones(2, 4)), "must hold integers"),
    (lambda: attend(segment_ids=(IDS, None)), "an array, or a pair of arrays"),
    (lambda: attend(dropout_p=0.1, dropout_key=OFFSETS), "one jax.random.key, not int32"),
    (lambda: attend(dropout_key=jax.random.split(jax.random.key(0))), "one jax.random.key"),
    (lambda: packed(OFFSETS, None), "must be arrays, not None"),
    (lambda: packed(OFFSETS, OFFSETS.astype(F32)), "cu_seqlens_k must hold integers"),
    (lambda: jax.jit(lambda n: packed(max_seqlen_q=n))(4), "max_seqlen_q is static"),
    (lambda: dot_product_attention(*[Q.astype(F32)] * 3), "float32; cast with astype"),
    (lambda: like_jax(mask=ones(4, 4)), "mask must be bool"),
    (lambda: like_jax(local_window_size=(1, 2, 3)), "an int or a pair"),
    (lambda: rope(Q, TABLE.astype(BF16), TABLE.astype(BF16)), "cos is bfloat16"),
    (lambda: rope(Q, TABLE, TABLE, ones(4, dtype=F32)), "positions is float32"),
    (lambda: gated_mlp(X, X, X, X.T, checkpoint_names="gu"), "a tuple of strings, not 'gu'"),
    (lambda: gated_mlp(X, X, X.astype(F16), X.T), "w_up is float16"),
    (lambda: rope_tables(8.0, 4), "integer"),
    (lambda: rope_tables(8, 4, scaling="yarn"), "dict or None"),
]


@pytest.mark.parametrize("kernels", [families.BEST_CPU, families.PLAIN], ids=str)
@pytest.mark.parametrize(
    ("error", "call", "message"),
    [(ValueError, *row) for row in WRONG_VALUES] + [(TypeError, *row) for row in WRONG_TYPES],
)
def test_a_wrong_call_raises_while_tracing(error, call, message, kernels):
    with kernels.selected(), pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_options_may_be_numpy_or_concrete_jax_scalars():
    plain = attend(softmax_scale=0.25, causal=True, return_lse=True)
    exotic = attend(
        softmax_scale=jnp.float32(0.25), causal=np.True_, return_lse=1, window_size=[-1, -1]
    )
    np.testing.assert_array_equal(exotic[1], plain[1])


@pytest.mark.parametrize("table", ["cos", "sin"])
def test_the_gradient_of_a_rope_table_raises_rather_than_being_zero(table):
    def loss(values, wrap=lambda x: x):
        return rope(Q, **{"cos": TABLE, "sin": TABLE, table: wrap(values)}).sum()

    with pytest.raises(TypeError, match=f"not differentiable in {table}"):
        jax.grad(loss)(TABLE)
    assert not jax.grad(loss)(TABLE, jax.lax.stop_gradient).any()


def test_second_derivatives_and_forward_mode_raise():
    x = ones(8, dtype=F32)
    gradient = jax.grad(lambda x: rms_norm(x, x).sum())
    with pytest.raises(NotImplementedError, match="not differentiable twice"):
        jax.grad(lambda x: gradient(x).sum())(x)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(rms_norm, (x, x), (x, x))


def test_integer_positions_pass_through_grad():
    def loss(x, positions):
        return rope(x, TABLE, 0 * TABLE, positions).sum()

    dx, _ = jax.grad(loss, (0, 1), allow_int=True)(Q, ones(4, dtype=np.int32))
    np.testing.assert_array_equal(dx, Q)


def test_a_symbolic_shape_is_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), BF16)
    with pytest.raises(ValueError, match="x needs a fixed shape"):
        jax.eval_shape(rms_norm, x, ones(8))
