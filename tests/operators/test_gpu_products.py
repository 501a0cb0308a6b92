"""What only a GPU can get wrong: the many cuts of a product, and kernels that start early.

Operands are small integers, so every sum is exact in whatever order it is made.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_aiter.activation import softmax
from jax_aiter.bench.cases import random_gemm_shapes
from jax_aiter.gemm import gemm
from jax_aiter.layernorm import layer_norm
from jax_aiter.mlp import gated_mlp
from jax_aiter.nn import dot_general
from jax_aiter.rmsnorm import rms_norm, rms_norm_with_add
from jax_aiter.rope import rope, rope_tables
from support.case import BF16, F32

pytestmark = pytest.mark.gpu


def integers(seed, *shape):
    return np.random.default_rng(seed).integers(-3, 4, shape, np.int8).astype(F32)


# Cuts that the drawn shapes miss on 132 processors, such as whole tiles beside split sums.
RARE_CUTS = [(8744, 264, 1720), (8480, 352, 2336), (80, 184, 7416), (4536, 264, 5816)]


@pytest.mark.parametrize(("m", "n", "k"), random_gemm_shapes(24, 72, 5000) + RARE_CUTS)
def test_every_cut_of_a_product_is_exact(m, n, k):
    a, b, c = integers(0, m, k), integers(1, n, k), integers(2, m, n)

    @jax.jit
    def products(a, a_transposed, b, c):
        out, pull_back = jax.vjp(gemm, a, b)
        rounded = out, dot_general(a_transposed, b, (((0,), (1,)), ((), ()))), gemm(a, b, c)
        return *rounded, *pull_back(c), gemm(a, b, c, alpha=2, beta=-1, out_dtype=F32)

    exact = a @ b.T
    rounded = (x.astype(BF16) for x in (exact, exact, exact + c, c @ b, c.T @ a))
    results = products(*(x.astype(BF16) for x in (a, a.T, b, c)))
    for result, reference in zip(results, [*rounded, 2 * exact - c], strict=True):
        np.testing.assert_array_equal(np.asarray(result, F32), reference.astype(F32))


@pytest.mark.parametrize("options", [{}, {"xla_gpu_enable_command_buffer": ""}], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(16, 1024), (264, 512), (2048, 1024)])
def test_a_chain_of_kernels_gives_what_they_give_one_at_a_time(rows, width, options):
    """Each reads what the last one wrote, and XLA hands it memory that the last one read."""
    keys = jax.random.split(jax.random.key(0), 2)
    x = jax.random.normal(keys[0], (rows, width), BF16)
    w = jax.random.normal(keys[1], (width, width), BF16) / width**0.5
    gamma, tables = jnp.ones(width, BF16), rope_tables(width, rows)

    def gradient_of(function):
        return lambda x, w, gamma: jax.vjp(function, x, gamma)[1](x)[0]

    links = [
        lambda x, w, gamma: gemm(x, w),
        lambda x, w, gamma: rms_norm(x, gamma),
        lambda x, w, gamma: gated_mlp(x, w, w, w),
        lambda x, w, gamma: layer_norm(x, gamma, gamma),
        lambda x, w, gamma: rope(x[:, None], *tables)[:, 0],
        lambda x, w, gamma: gemm(x, w, x),
        lambda x, w, gamma: 2 * x,  # XLA's own kernel
        lambda x, w, gamma: softmax(x),
        lambda x, w, gamma: rms_norm_with_add(x, x, gamma)[0],
        gradient_of(lambda x, gamma: layer_norm(x, gamma, gamma)),
    ]

    def chain(x, w, gamma, between=lambda x: x):
        for link in 4 * [*map(jax.jit, links)]:
            x = between(link(x, w, gamma))
        return x

    expected = np.asarray(chain(x, w, gamma, jax.block_until_ready), F32)
    assert np.isfinite(expected).all()
    assert expected.std() > 0
    together = jax.jit(chain, compiler_options=options)
    for _ in range(20):
        np.testing.assert_array_equal(np.asarray(together(x, w, gamma), F32), expected)
