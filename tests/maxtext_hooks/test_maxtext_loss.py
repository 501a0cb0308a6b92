"""The hook that fuses MaxText's tiled loss."""

import contextlib
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_aiter import maxtext, target
from support.maxtext_parts import (
    BF16,
    TILED,
    assert_agree,
    config_and_mesh,
    of_loss,
)

pytestmark = [pytest.mark.maxtext, pytest.mark.usefixtures("quick_compiles")]


@contextlib.contextmanager
def tiled_loss(mt, is_train=True, stray=None, **settings):
    """MaxText's tiled loss on its mesh, over rows with padding.

    Yields it as a function of the hidden states and the head's parameters, and then those.
    """
    flax, models, sharding, tiling = map(
        importlib.import_module,
        (
            "flax",
            "maxtext.models.models",
            "maxtext.utils.sharding",
            "maxtext.utils.vocabulary_tiling",
        ),
    )
    config, mesh = config_and_mesh(**TILED, **settings)
    rng = np.random.default_rng(0)
    data = {"targets": rng.integers(512, size=(8, 16), dtype=np.int32)}
    data["targets_segmentation"] = rng.integers(3, size=(8, 16), dtype=np.int32)
    data["targets"][0, :2] = stray or data["targets"][0, :2]
    data["targets_segmentation"][0, :2] = 1

    def placed(shape, axes, dtype):
        values = rng.normal(0, 1 if len(shape) != 2 else 0.2, shape).astype(dtype)
        return jax.device_put(values, sharding.create_sharding(mesh, axes))

    def apply(x, *values):
        state = jax.tree.unflatten(jax.tree.structure(head), values)
        others = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), rest)
        model = mt.nnx.merge(graph, state, others, copy=True)
        return sum(tiling.vocab_tiling_nnx_loss(model, x, jax.device_put(data), config, is_train))

    with jax.set_mesh(mesh), flax.linen.logical_axis_rules(config.logical_axis_rules):
        with mt.nnx.use_eager_sharding(False):
            graph, head, rest = jax.eval_shape(
                lambda: mt.nnx.split(
                    models.Transformer(config, mesh, None, rngs=mt.nnx.Rngs(0)),
                    tiling._is_output_head_param_path,
                    ...,
                )
            )
        variables = jax.tree.leaves(head, is_leaf=lambda x: isinstance(x, mt.nnx.Param))
        axes = "activation_batch", "activation_length", "activation_embed"
        weights = (placed(x.shape, x.out_sharding, x.dtype) for x in variables)
        yield apply, placed((8, 16, 128), axes, config.dtype), *weights


TIED = {"logits_via_embedding": True, "normalize_embedding_logits": False}


@pytest.mark.parametrize("case", [{}, TIED], ids=["dense", "tied"])
def test_a_fused_loss_equals_maxtexts_own(mt, case):
    def run():
        with tiled_loss(mt, **case) as (apply, *operands), target.record() as kernels:
            both = jax.value_and_grad(apply, range(len(operands)))
            return *jax.jit(both)(*operands), {choice.operator for choice in kernels}

    own_loss, own_gradients, _ = run()
    maxtext.enable(**BF16)
    loss, gradients, operators = run()
    assert of_loss(operators)
    np.testing.assert_allclose(loss, own_loss, rtol=1e-3)
    assert_agree(gradients, own_gradients)


def test_a_target_outside_the_vocabulary_adds_no_loss_as_in_maxtext(mt):
    def loss():
        with tiled_loss(mt, stray=(-3, 512)) as (apply, *operands):
            return jax.jit(apply)(*operands)

    expected = loss()
    maxtext.enable(**BF16)
    np.testing.assert_allclose(loss(), expected, rtol=1e-3)


HEAD_DROPOUT = {"enable_dropout": True, "dropout_rate": 0.5}
FUSED_LOSSES = {"evaluation": HEAD_DROPOUT | {"is_train": False}}
OWN_LOSSES = {
    "z-loss": {"z_loss_multiplier": 1e-4},
    "soft-cap": TIED | {"final_logits_soft_cap": 30.0},
    "scaled-logits": {"logits_via_embedding": True},
    "float32-logits": TIED | {"logits_dot_in_fp32": True},
    "bfloat16-softmax": {"cast_logits_to_fp32": False},
    "float16-by-bfloat16": TIED | {"dtype": "float16"},
    "dropout": HEAD_DROPOUT,
}


@pytest.mark.parametrize("name", FUSED_LOSSES | OWN_LOSSES)
def test_a_loss_is_fused_unless_something_would_be_lost(mt, name):
    maxtext.enable(**BF16)
    with tiled_loss(mt, **(FUSED_LOSSES | OWN_LOSSES)[name]) as (apply, *operands):
        program = str(jax.make_jaxpr(apply)(*operands))
    assert ("name=linear_cross_entropy" in program) == (name in FUSED_LOSSES)
