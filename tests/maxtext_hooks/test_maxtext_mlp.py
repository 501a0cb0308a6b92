"""The hook that fuses MaxText's `MlpBlock`."""

import contextlib
import importlib
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_aiter import maxtext, target
from jax_aiter.maxtext import _mlp
from support import hlo
from support.maxtext_parts import (
    BF16,
    MLP_KERNELS,
    assert_agree,
    config_and_mesh,
    normal,
)

pytestmark = [pytest.mark.maxtext, pytest.mark.usefixtures("quick_compiles")]

STACKED, EXPLICIT = {"fused_mlp": True}, {"shard_mode": "explicit"}
FSDP = {"ici_fsdp_parallelism": 8, "ici_tensor_parallelism": 1}
FSDP_2D = {"ici_tensor_parallelism": 1, "ici_fsdp_transpose_parallelism": 2}


def swiglu_block(mt, config, mesh, **options):
    plain = {
        "activations": ("silu", "linear"),
        "intermediate_dropout_rate": 0,
        "dtype": config.dtype,
        "kernel_init": lambda _key, shape, *_: jnp.zeros(shape),
    }
    with mt.nnx.use_eager_sharding(False):
        return mt.linears.MlpBlock(config, mesh, 128, 256, rngs=mt.nnx.Rngs(0), **plain | options)


@contextlib.contextmanager
def mlp(mt, options=None, deterministic=False, **settings):
    """An `MlpBlock` on its mesh, by default `fsdp=4` by `tensor=2`.

    Yields it as a function of its input and its parameters, and then those.
    """
    flax = importlib.import_module("flax")
    sharding = importlib.import_module("maxtext.utils.sharding")
    config, mesh = config_and_mesh(**settings)
    block = swiglu_block(mt, config, mesh, **options or {})
    graph, parameters, rest = mt.nnx.split(block, mt.nnx.Param, ...)
    variables = jax.tree.leaves(parameters, is_leaf=lambda x: isinstance(x, mt.nnx.Param))

    def placed(seed, shape, axes, scale, dtype):
        values = np.random.default_rng(seed).normal(0, scale, shape).astype(dtype)
        return jax.device_put(values, sharding.create_sharding(mesh, axes))

    def apply(x, *values):
        state = jax.tree.unflatten(jax.tree.structure(parameters), values)
        block = mt.nnx.merge(graph, state, rest, copy=True)
        hidden = sharding.create_sharding(mesh, block.intermediate_logical)
        return block(
            x, deterministic=deterministic, intermediate_sharding=hidden, out_sharding=tokens
        )

    with jax.set_mesh(mesh), flax.linen.logical_axis_rules(config.logical_axis_rules):
        axes = "activation_batch", "activation_norm_length", "activation_embed"
        tokens = sharding.create_sharding(mesh, axes)
        weights = (
            placed(seed, x.shape, x.out_sharding, 1 if x.ndim == 1 else 0.1, x.dtype)
            for seed, x in enumerate(variables, 1)
        )
        yield apply, placed(0, (8, 16, 128), axes, 1, config.dtype), *weights


def with_own_cotangent(function):
    """Jits the result and all gradients. The result is a cotangent that any mesh accepts."""

    def both(*operands):
        out, pull_back = jax.vjp(function, *operands)
        return out, *pull_back(out)

    return jax.jit(both)


def compiled_mlp(mt, **case):
    """The program with its gradients, its operands, and the operators in it."""
    with mlp(mt, **case) as (apply, *operands), target.record() as kernels:
        compiled = with_own_cotangent(apply).lower(*operands).compile()
    return compiled, operands, {choice.operator for choice in kernels}


@pytest.mark.parametrize(
    "case",
    [
        {"options": {"use_pre_norm": True}, "activations_in_float32": True},
        EXPLICIT,
        STACKED | FSDP,
    ],
    ids=["norm-float32-gate", "explicit", "stacked"],
)
def test_a_fused_mlp_equals_maxtexts_own(mt, case):
    compiled, operands, _ = compiled_mlp(mt, **case)
    expected = compiled(*operands)
    maxtext.enable(**BF16)
    compiled, operands, operators = compiled_mlp(mt, **case)
    assert operators == MLP_KERNELS
    assert_agree(compiled(*operands), expected)


DROPOUT = {"options": {"intermediate_dropout_rate": 0.5}}
FUSED_MLPS = {"idle-dropout": DROPOUT | {"deterministic": True}}
SEPARATE_MLPS = {
    "gelu": {"options": {"activations": ("gelu", "linear")}},
    "gate-second": {"options": {"activations": ("linear", "silu")}},
    "bias": {"options": {"use_bias": True}},
    "clipping": {"options": {"activations_limit": 1.0}},
    "dropout": DROPOUT,
    "split-stack": STACKED,
    "only-weights-split": {"ici_tensor_parallelism": 1, "ici_autoregressive_parallelism": 2},
}


@pytest.mark.parametrize("name", FUSED_MLPS | SEPARATE_MLPS)
def test_an_mlp_is_fused_unless_something_would_be_lost(mt, name):
    maxtext.enable(**BF16)
    with mlp(mt, **(FUSED_MLPS | SEPARATE_MLPS)[name]) as (apply, *operands):
        program = str(jax.make_jaxpr(apply)(*operands))
    assert ("name=gated_mlp" in program) == (name in FUSED_MLPS)
    assert ("name=gemm" in program) == (name in SEPARATE_MLPS)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"dtype": "float32"}, "float32 x float32"),
        ({"options": {"weight_dtype": jnp.float8_e4m3fn}}, "that MaxText quantises"),
    ],
    ids=["float32", "fp8-weights"],
)
def test_an_mlp_of_declined_layers_is_declined(mt, case, reason):
    maxtext.enable(**BF16)
    with pytest.raises(target.FallbackError, match=reason):
        compiled_mlp(mt, **case)


def test_lora_adapters_are_not_left_out(mt, monkeypatch):
    qwix = importlib.import_module("qwix")
    monkeypatch.delenv("JAX_AITER_STRICT")
    maxtext.enable(**BF16)
    config, mesh = config_and_mesh()
    provider = qwix.LoraProvider(module_path="wi_0|wo", rank=4, alpha=1.0)

    def adapters(x):
        block = swiglu_block(mt, config, mesh)
        adapted = qwix.apply_lora_to_model(block, provider, x, rngs=mt.nnx.Rngs(0))
        return jax.tree.leaves(mt.nnx.state(adapted, mt.nnx.LoRAParam))

    with mt.nnx.use_eager_sharding(False), pytest.warns(target.FallbackWarning, match="LoRA"):
        assert len(jax.eval_shape(adapters, normal(0, 8, 16, 128))) == 4


def test_a_fused_mlp_keeps_maxtexts_steps_on_weights_and_the_outputs_name(mt):
    maxtext.enable(**BF16)
    with mlp(mt, **FSDP_2D, dense_fsdp_use_two_stage_all_gather=True) as (apply, *operands):
        program = str(jax.make_jaxpr(apply)(*operands))
    assert "gated_mlp" in program
    assert program.count("optimization_barrier") == 3  # between each weight's two gathers
    assert "name=mlpwo" in program


@pytest.mark.parametrize("case", [{}, STACKED | FSDP], ids=["tensor", "stacked"])
def test_minimal_remat_projects_once_in_a_fused_mlp(mt, case):
    def projections(policy):
        with mlp(mt, **case) as (apply, *operands):
            layer = with_own_cotangent(jax.checkpoint(apply, policy=policy))
            return hlo.kernel_calls(layer.lower(*operands).compile(), "gemm_swiglu")

    maxtext.enable(**BF16)
    assert projections(mt.nnx_decoders.NNXDecoder.minimal_policy(None)) == 1
    assert projections(None) == 2


@pytest.mark.parametrize("case", [{}, STACKED | FSDP], ids=["tensor", "stacked"])
def test_a_fused_mlp_gathers_no_more_than_separate_products(mt, monkeypatch, case):
    def gathered_elements(swiglu_calls):
        compiled = compiled_mlp(mt, **case)[0]
        assert hlo.kernel_calls(compiled, "gemm_swiglu") == swiglu_calls
        shapes = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather\(", compiled.as_text())
        assert len(shapes) == compiled.as_text().count(" all-gather(")
        return sum(math.prod(map(int, shape.split(","))) for shape in shapes)

    maxtext.enable(**BF16)
    fused = gathered_elements(swiglu_calls=1)
    monkeypatch.setattr(_mlp, "fits", lambda *_: False)
    assert 0 < fused <= gathered_elements(swiglu_calls=0)
