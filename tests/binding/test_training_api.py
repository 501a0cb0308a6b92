"""A program for JAX-AITER's training API: every call, spelt as its users spell it.

It imports public names alone, chooses no target and takes its answers from NumPy, so it runs
unchanged wherever JAX does. Each test is one compiled step. Other tests have the edge cases.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_aiter
from jax_aiter import fetch_mha, ops
from jax_aiter.activation import silu_and_mul
from jax_aiter.gemm import gemm
from jax_aiter.gemm_fp4 import (
    Fp4Recipe,
    MXFP4Quantizer,
    Mxfp4Tensor,
    WeightWorkspace,
    default_workspace,
    gemm_a4w4,
    gemm_a16w4,
    gemm_fp4,
    gemm_fp4_bf16,
    gemm_fp4_gate_up_bf16,
    gemm_fp4_gate_up_raw,
    reset_default_workspace,
)
from jax_aiter.gemm_fp4.fp4_utils import (
    MXFP4_BLOCK_SIZE,
    MXFP4_LUT,
    bf16_to_mxfp4,
    e8m0_shuffle,
    e8m0_to_f32,
    mxfp4_to_bf16,
    shuffle_weight,
)
from jax_aiter.mha import flash_attn_func, flash_attn_varlen, flash_attn_varlen_raw
from jax_aiter.quant import quantize
from jax_aiter.rmsnorm import rms_norm, rms_norm_with_add

BF16_ERROR = 0.01  # relative, in the L2 norm
FP4_ERROR = 0.25  # 0.16 is expected on Gaussian inputs, and more with stochastic rounding
SR_KEY = np.uint32([1, 2, 3, 4])


@pytest.fixture(autouse=True, params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def _platform(request):
    assert jax.default_backend() == request.param


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes]


def wide(*arrays):
    return [np.asarray(x).astype(np.float64) for x in arrays]


def assert_near(found, expected, error=BF16_ERROR):
    assert found.shape == expected.shape
    assert np.linalg.norm(wide(found)[0] - expected) <= error * np.linalg.norm(expected)


def assert_descends(gradients, loss, inputs):
    """Along each gradient, the float64 loss rises by that gradient's length."""
    for index, gradient in enumerate(gradients):
        assert (gradient.shape, gradient.dtype) == (inputs[index].shape, inputs[index].dtype)
        (direction,), moved = wide(gradient), wide(*inputs)
        length = np.linalg.norm(direction)
        moved[index] += 1e-4 * direction / length
        assert (loss(*moved) - loss(*wide(*inputs))) / 1e-4 == pytest.approx(length, rel=0.02)


def attend(q, k, v, visible, bias=0.0, cap=None, sinks=-np.inf, kept=1.0):
    """One sequence: [S, H, D]."""
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    weights = np.exp((cap * np.tanh(scores / cap) if cap else scores) + bias) * visible
    total = weights.sum(-1) + np.exp(np.reshape(sinks, (-1, 1)))
    return np.einsum("hqk,khd->qhd", kept * weights / total[..., None], v), np.log(total)


def test_attention():
    q, k, v, dout, bias = draw((64, 4, 32), (64, 2, 32), (64, 2, 32), (64, 4, 32), (64, 64))
    slopes, sinks = np.float32([0.5, 0.25, 0.125, 0.0625]), np.float32([0, 1, 2, 3])
    starts, logical = np.int32([0, 24, 64, 64]), np.int32([0, 24, 60, 60])
    position = np.arange(64)
    ids = np.int32(position >= 24)
    behind = position[:, None] - position
    packed = (behind >= 0) & (ids[:, None] == ids)

    def maxtext(q, k, v):
        return flash_attn_varlen_raw(
            q, k, v, starts, starts, logical, logical, 64, 64, 0.0, 32**-0.5, True, (-1, -1)
        )

    mesh = jax.sharding.Mesh(jax.devices()[:1], ("fsdp",))
    on_each_device = jax.shard_map(maxtext, mesh=mesh, in_specs=P("fsdp"), out_specs=P("fsdp"))
    keep_context = jax.checkpoint_policies.save_only_these_names("context")

    @jax.jit
    def step(q, k, v, key):
        out, pull = jax.vjp(jax.checkpoint(on_each_device, policy=keep_context), q, k, v)
        batch = q[None], k[None], v[None]
        return (
            out,
            pull(jnp.asarray(dout)),
            flash_attn_varlen(q, k, v, starts, starts, None, None, 40, 40, causal=True),
            flash_attn_varlen(q, k, v, starts, starts, 40, 40, causal=True),  # the earlier order
            flash_attn_func(*batch, causal=True, segment_ids=ids[None]),
            flash_attn_func(
                *batch, 0.25, None, False, (16, 8), bias, slopes, True, True, True,
                dropout_key=key, softcap=5.0, sinks=sinks,
            ),
        )  # fmt: skip

    out, gradients, (varlen,), (older,), (segmented,), (dropped, lse, probs) = jax.device_get(
        step(q, k, v, jax.random.key(0))
    )
    expected, _ = attend(*wide(q, k, v), packed)
    for found in (varlen, older, segmented[0]):
        assert_near(found, expected)
    assert_near(out[:60], expected[:60])
    assert not out[60:].any()
    assert_descends(gradients, lambda *x: (attend(*x, packed)[0] * dout)[:60].sum(), (q, k, v))

    kept = probs[0] <= int(255 * 0.75)
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    added = wide(bias)[0] - slopes[:, None, None] * abs(behind)
    window = (behind <= 16) & (behind >= -8)
    expected, expected_lse = attend(*wide(q, k, v), window, added, 5.0, sinks, kept / 0.75)
    assert_near(dropped[0], expected)
    assert_near(lse[0], expected_lse)


def test_attention_over_padding():
    inputs = q, k, v, _ = draw((64, 4, 32), (64, 2, 32), (64, 2, 32), (64, 64))
    slopes, sinks = np.float32([0.5, 0.25, 0.125, 0.0625]), np.float32([0, 1, 2, 3])
    starts, real = np.int32([0, 64]), np.int32([0, 40])
    ids = np.zeros((1, 64), np.int32)

    def padded(q, k, v, bias, sinks):
        out, lse = flash_attn_func(
            q[None], k[None], v[None], bias=bias, return_lse=True, cu_seqlens_q=real,
            cu_seqlens_kv=real, sinks=sinks, segment_ids=(ids, ids),
        )  # fmt: skip
        return (out[0].astype(jnp.float32) * q).sum() + lse[0, :, :40].sum()

    def expected(q, k, v, bias, sinks):
        out, lse = attend(q[:40], k[:40], v[:40], True, bias[:40, :40], sinks=sinks)
        return (out * q[:40]).sum() + lse.sum()

    @jax.jit
    def step(q, k, v, bias, sinks):
        return jax.grad(padded, range(5))(q, k, v, bias, sinks), flash_attn_varlen(
            q, k, v, starts, starts, real, real, 40, 40, 0.0, None, False, (-1, -1), True, True,
            softcap=5.0, sinks=sinks, alibi_slopes=slopes,
        )  # fmt: skip

    gradients, (out, lse) = jax.device_get(step(*inputs, sinks))
    assert_descends(gradients, expected, (*inputs, sinks))
    distance = abs(np.arange(40)[:, None] - np.arange(40))
    alibi = -slopes[:, None, None] * distance
    wanted, wanted_lse = attend(*wide(q[:40], k[:40], v[:40]), True, alibi, 5.0, sinks)
    assert_near(out[:40], wanted)
    assert_near(lse[:, :40], wanted_lse)
    assert not out[40:].any()


def test_a_stack_of_mlps():
    inputs = x, gamma, weights = draw((32, 64), (64,), (2, 128, 64))
    weights /= 8

    def norm(x, gamma):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma

    def gated(both):
        return both[:, :64] / (1 + np.exp(-both[:, :64])) * both[:, 64:]

    def expected(x, gamma, weights):
        hidden = norm(x, gamma)
        for weight in weights:
            x = x + gated(hidden @ weight.T)
            hidden = norm(x, gamma)
        return hidden

    def model(x, gamma, weights):
        def layer(carry, weight):
            gate, up = jnp.split(gemm(carry[0], weight), 2, axis=-1)
            return rms_norm_with_add(silu_and_mul(gate, up), carry[1], gamma), None

        return jax.lax.scan(jax.checkpoint(layer), (rms_norm(x, gamma), x), weights)[0][0]

    @jax.jit
    def step(x, gamma, weights):
        out, pull = jax.vjp(model, x, gamma, weights)
        both = ops.gemm_bf16(x, weights[0])
        gatings = silu_and_mul(both), ops.silu_and_mul(both[:, :64], both[:, 64:])
        fused = ops.rmsnorm_fwd(x, gamma, x, save_rms=True, fused_add=True)
        return out, pull(x[::-1]), gatings, fused, ops.rmsnorm_fwd(x, gamma)

    out, gradients, gatings, (y, total, inverse), plain = jax.device_get(step(*inputs))
    x, gamma, weights = wide(*inputs)
    assert_near(out, expected(x, gamma, weights), 2 * BF16_ERROR)
    assert_descends(gradients, lambda *moved: (expected(*moved) * x[::-1]).sum(), inputs)
    for found in gatings:
        assert_near(found, gated(x @ weights[0].T))
    for found in (y, plain[0]):
        assert_near(found, norm(x, gamma))
    assert_near(total, 2 * x, 0)
    assert_near(inverse, (4 * x * x).mean(-1) ** -0.5)
    assert plain[1].shape == plain[2].shape == (0,)


def test_training_in_mxfp4():
    x, w, dout = draw((64, 64), (64, 64), (64, 64))

    @jax.jit
    def step(x, w, dout, key):
        def trained(function, cotangent):
            out, pull = jax.vjp(function, x, w)
            return out, *pull(cotangent)

        recipe = Fp4Recipe.maxtext()
        own = Fp4Recipe(hadamard=(), highp=("dgrad",), floor_scales=True, weight_2d=True)
        return (
            trained(gemm_fp4_bf16, dout),
            trained(lambda x, w: gemm_fp4_bf16(x, w, sr_key=key, recipe=recipe), dout),
            trained(lambda x, w: gemm_fp4_bf16(x, w, recipe=own), dout),
            trained(lambda x, w: gemm_fp4_gate_up_bf16(x, w, -w)[0], dout),
            trained(lambda x, w: gemm_fp4_gate_up_raw(x, -w, w)[1], dout),
        )

    results = jax.device_get(step(x, w, dout, SR_KEY))
    x, w, dout = wide(x, w, dout)
    for result in results:
        for found, expected in zip(result, (x @ w.T, dout @ w, dout.T @ x), strict=True):
            assert found.dtype == jnp.bfloat16
            assert_near(found, expected, FP4_ERROR)


def test_stored_mxfp4():
    x, w = draw((64, 64), (64, 64))

    @jax.jit
    def step(x, w, key):
        (a, a_scale), (b, b_scale) = bf16_to_mxfp4(x), bf16_to_mxfp4(w)
        stored = a, a_scale, e8m0_to_f32(a_scale), mxfp4_to_bf16(a, a_scale)
        exact = (
            gemm_fp4(a, shuffle_weight(b), e8m0_shuffle(a_scale), e8m0_shuffle(b_scale)),
            gemm_a4w4(a, b, a_scale, b_scale),
            gemm_a16w4(stored[-1], b, b_scale),
        )

        def product(left, right):
            return ops.gemm_fp4(left[0], right[0], left[1], right[1])

        weight = default_workspace().get_or_quantize(w, MXFP4Quantizer.for_weight())
        activation = MXFP4Quantizer.for_activation().quantize(x)
        gradient = MXFP4Quantizer.for_grad()(x)
        unfused = MXFP4Quantizer(columnwise=False, use_fused_kernel=False)
        dual = ops.cast_mxfp4_dual(w, shuffle_fp4=True, use_sr_col=True, sr_key=key, sr_role=1)
        rough = (
            product(activation.rowwise_tuple(), weight.rowwise_tuple()),
            product(gradient.rowwise_tuple(), weight.columnwise_tuple()),
            product(ops.cast_mxfp4(x, shuffle_fp4=False), dual[:2]),
            product(gradient.rowwise_tuple(), dual[2:]),
            gemm_a16w4(x, *quantize(w, jnp.int4, block=(1, 128))),
            product(unfused(x).rowwise_tuple(), dual[2:]),
        )
        return stored, mxfp4_to_bf16(b, b_scale), exact, rough, weight

    (data, scale, factor, a), b, exact, rough, weight = jax.device_get(step(x, w, SR_KEY))
    x, w, a, b = wide(x, w, a, b)
    codes = np.stack([data & 15, data >> 4], axis=-1).reshape(x.shape)
    assert_near(factor, 2.0 ** (np.int32(scale) - 127), 0)
    assert_near(a, np.asarray(MXFP4_LUT)[codes] * factor.repeat(MXFP4_BLOCK_SIZE, axis=1), 0)
    assert_near(a, x, FP4_ERROR)
    for found in exact:
        assert_near(found, a @ b.T)
    for found, expected in zip(rough, (x @ w.T, x @ w) * 3, strict=True):
        assert_near(found, expected, FP4_ERROR)
    assert isinstance(weight, Mxfp4Tensor)
    assert (weight.has_rowwise, weight.has_columnwise) == (True, True)


def test_the_cache_of_weights():
    (weight,) = draw((64, 64))
    quantizer = MXFP4Quantizer.for_weight()
    own = WeightWorkspace()
    for cache in (own, default_workspace()):
        first = cache.get_or_quantize(weight, quantizer, cache_name="w")
        kept = cache.get_or_quantize(-weight, quantizer, cache_name="w", skip_update_flag=True)
        forced = cache.get_or_quantize(weight, quantizer, cache_name="w", force_update=True)
        assert kept is first is not forced
        cache.get_or_quantize(weight, quantizer, cache_name="gone")
        cache.evict("gone")
        assert ("w" in cache, len(cache), list(cache.keys())) == (True, 1, ["w"])
    reset_default_workspace()
    assert (len(default_workspace()), len(own)) == (0, 1)
    own.reset()
    assert len(own) == 0


def test_the_install_step():
    assert jax_aiter.__version__
    assert (jax_aiter.mha.flash_attn_func, jax_aiter.ops) == (flash_attn_func, ops)
    assert fetch_mha.main(["--force", "--skip-arch-check"]) == 0
