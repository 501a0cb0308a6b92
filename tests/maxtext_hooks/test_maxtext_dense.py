"""The hook in MaxText's `DenseGeneral`."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_aiter import maxtext, target
from jax_aiter.gemm import gemm, gemm_fp8_bf16
from jax_aiter.gemm_fp4 import Fp4Recipe, gemm_fp4_bf16
from jax_aiter.views import view
from support.maxtext_parts import FP4, FP8, MLP, dense, with_gradients

pytestmark = [pytest.mark.maxtext, pytest.mark.usefixtures("quick_compiles")]

HEAD = ("embed_vocab", "vocab")
QUERY, OUT = ("embed_attn", "q_heads", "kv"), ("heads", "kv", "embed_attn")


def rotated_fp4(a, b):
    return gemm_fp4_bf16(a, b, recipe=Fp4Recipe(hadamard="all"))


@pytest.mark.parametrize(
    ("selected", "axes", "summed", "free", "product"),
    [
        (FP4, MLP, (128,), (64,), gemm_fp4_bf16),
        (FP4, ("embed", "num_activations", "mlp"), (128,), (2, 64), gemm_fp4_bf16),
        (FP4 | {"recipe": Fp4Recipe(hadamard="all")}, MLP, (128,), (64,), rotated_fp4),
        (FP4, MLP, (96,), (64,), gemm),
        (FP4, QUERY, (128,), (2, 32), gemm),
        (FP4 | {"fp4_attention": True}, OUT, (4, 32), (64,), gemm_fp4_bf16),
        (FP4 | {"fp4_attention": True}, HEAD, (128,), (64,), gemm),
        (FP8, QUERY, (128,), (2, 32), gemm_fp8_bf16),
        (FP8, HEAD, (128,), (64,), gemm),
    ],
)
def test_each_layer_gets_its_product(mt, selected, axes, summed, free, product):
    def direct(x, w):
        depth = np.prod(summed)
        a, b = x.reshape(2, 64, depth), view(w.reshape(depth, -1)).T
        return product(a, b).reshape(2, 64, *free)

    maxtext.enable(**selected)
    apply, x, w = dense(mt, axes, summed, free)
    results, operators = with_gradients(apply, x, w)
    expected, expected_operators = with_gradients(direct, x, w)
    assert operators == expected_operators
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, reference, atol=2**-7 * np.abs(reference).max())


def test_a_declined_layer_warns_once(mt, monkeypatch):
    monkeypatch.delenv("JAX_AITER_STRICT")
    apply, x, w = dense(mt, MLP, dtype=jnp.float32)
    expected = apply(x, w)
    maxtext.enable(**FP4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            np.testing.assert_array_equal(apply(x, w), expected)
    (warning,) = (x for x in caught if x.category is target.FallbackWarning)
    assert "float32 x float32" in str(warning.message)


def test_minimal_remat_keeps_the_casts_that_the_recipe_names(mt):
    def kept(recipe):
        maxtext.enable(**FP4, recipe=recipe)
        apply, x, w = dense(mt, MLP, free=(1024,))  # whole blocks for each of eight devices
        layer = jax.checkpoint(apply, policy=mt.nnx_decoders.NNXDecoder.minimal_policy(None))
        residuals = jax.eval_shape(lambda: jax.vjp(layer, x, w)[1])
        return {leaf.dtype.name for leaf in jax.tree.leaves(residuals)}

    assert "float8_e5m2" in kept(Fp4Recipe.maxtext()) - kept(Fp4Recipe())
