"""The whole training step of Llama 3.1 8B over eight GPUs, lowered with none present."""

import collections
import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractMesh, AxisType

from jax_aiter import target
from jax_aiter.recipe import llama, model, text, training
from jax_aiter.recipe.parallel import Parallel
from jax_aiter.target import Target

TOKENS = 8192
H100, MI300, MI355 = Target("cuda", 90), Target("rocm", "gfx942"), Target("rocm", "gfx950")
LAYERS, TABLE = 32 * 218_103_808, 525_336_576  # the parameters in the layers, and in the head
DOWN = 32 * 4096 * 14336  # each layer's last product is not recomputed
GATHERED = {
    "bf16": 2 * LAYERS * 2,
    "fp8": 2 * (LAYERS + 4 * LAYERS // 128**2),
    "mxfp4": (3 * LAYERS - DOWN) * 17 // 32,  # by rows twice, and by columns once
}


def trace_step(config, precision, fsdp=8):
    parallel = Parallel(config, AbstractMesh((fsdp,), ("fsdp",), (AxisType.Auto,)))
    parallel.check(batch=fsdp)
    options = {"rotary": config.rotary(TOKENS), "remat": True, "precision": precision}
    optimizer = training.adamw(1e-4, 100)
    state = jax.eval_shape(
        lambda x: training.State(x, optimizer.init(x)), llama.param_shapes(config)
    )
    batch = text.Batch(*[jax.ShapeDtypeStruct((fsdp, TOKENS + 1), np.int32)] * 2)
    step = training.make_step(parallel.model(functools.partial(model.logits, **options)), optimizer)
    return step.trace(*parallel.abstract((state, batch)))


def collective_bytes(jaxpr):
    """For each kind, the sum of the sizes of the whole arrays."""
    totals = collections.Counter()
    for equation in jaxpr.eqns:
        name = equation.primitive.name.removesuffix("_invariant")
        if name in ("all_gather", "reduce_scatter", "psum", "all_to_all", "ppermute"):
            arrays = equation.outvars if name == "all_gather" else equation.invars
            totals[name] += sum(x.aval.size * x.aval.dtype.itemsize for x in arrays)
        for inner in jaxprs_in_params(equation.params):
            totals += collective_bytes(inner)
    return totals


@pytest.mark.parametrize(
    ("machine", "precision"),
    [(H100, "bf16"), (H100, "mxfp4"), (MI300, "fp8"), (MI355, "mxfp4")],
    ids=lambda x: getattr(x, "arch", x),
)
def test_it_lowers_with_no_fallback_and_moves_the_bytes_in_the_manual(machine, precision):
    with target.use(machine):
        traced = trace_step(llama.LLAMA_3_1_8B, precision)
    with target.record() as kernels:
        program = traced.lower(lowering_platforms=(machine.platform,)).as_text()
    families = {choice.family for choice in kernels}
    assert families <= {"hopper" if machine == H100 else "cdna", "portable"}
    assert {"attention", "attention_backward", "gemm", "rope_qkv"} <= {x.operator for x in kernels}
    assert "stablehlo.dot" not in program

    tables = 4 * TABLE + 2 * TABLE  # the embedding in f32, and the head
    assert collective_bytes(traced.jaxpr.jaxpr) == {
        "all_gather": GATHERED[precision] + tables,
        "reduce_scatter": 2 * LAYERS + tables,
        "psum": 4 * 4096 * (2 * 32 + 1),  # the norms
    }


@pytest.mark.parametrize(("precision", "travels_as"), [("fp8", "bf16"), ("mxfp4", "mxfp4")])
def test_over_64_gpus_only_mxfp4_has_whole_blocks(precision, travels_as):
    traced = trace_step(dataclasses.replace(llama.LLAMA_3_1_8B, layers=1), precision, fsdp=64)
    gathered = collective_bytes(traced.jaxpr.jaxpr)["all_gather"]
    assert gathered == GATHERED[travels_as] // 32 + 4 * TABLE + 2 * TABLE
