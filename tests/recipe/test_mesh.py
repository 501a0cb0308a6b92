"""The recipe on several devices of one process."""

import dataclasses
import functools
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_aiter.recipe import checkpoint, llama, model, plain, text, training
from jax_aiter.recipe.parallel import Parallel, make_mesh
from support import hlo

pytestmark = pytest.mark.usefixtures("quick_compiles")

CONFIG = dataclasses.replace(
    llama.TINY, layers=1, heads=4, kv_heads=2, head_dim=16, width=64, mlp_width=96
)
TIED = dataclasses.replace(CONFIG, layers=2, tied_head=True)
RANDOM = np.random.default_rng(0)
BATCH = text.Batch(
    RANDOM.integers(256, size=(8, 25), dtype=np.int32),
    np.sort(RANDOM.integers(3, size=(8, 25), dtype=np.int32)),
)
EVERYTHING = {"dp": 2, "fsdp": 2, "tp": 2, "remat": True}
SUM, GATHER = {"all-reduce"}, {"all-gather", "reduce-scatter"}


@functools.cache
def loss_and_gradients(config, module=model, remat=False, precision=None, **mesh):
    parallel = Parallel(config, make_mesh(mesh))
    logits = functools.partial(module.logits, rotary=config.rotary(24), remat=remat)
    logits = functools.partial(logits, precision=precision) if precision else logits
    params = jax.tree.map(lambda w: 3 * w, llama.random_params(jax.random.key(0), config))
    params = parallel.arranged(jax.device_put(params, parallel.shardings(params)))
    trained = parallel.model(logits)
    if module is model and mesh:  # as the command does; one device goes by way of the logits
        trained = parallel.fused_loss(functools.partial(model.loss, **logits.keywords))
    run = jax.value_and_grad(functools.partial(training.mean_loss, trained))
    # On a CPU, these passes would merge a recomputation with the original.
    options = {"xla_disable_hlo_passes": "cse,cse_barrier_expander"} if remat else None
    compiled = jax.jit(run).lower(params, parallel.put(BATCH)).compile(options)
    loss, gradients = compiled(params, parallel.put(BATCH))
    for gradient, weight in zip(*map(jax.tree.leaves, (gradients, params)), strict=True):
        assert gradient.sharding.is_equivalent_to(weight.sharding, weight.ndim)
    return float(loss), jax.tree.leaves(parallel.on_the_host(gradients)), compiled


@pytest.mark.parametrize(
    ("config", "options", "collectives"),
    [
        (CONFIG, {"dp": 8}, SUM),
        (CONFIG, {"fsdp": 8}, SUM | GATHER),
        (CONFIG, {"tp": 2}, SUM),
        (TIED, EVERYTHING, SUM | GATHER),
        (CONFIG, {"fsdp": 4, "tp": 2, "module": plain}, SUM | GATHER),
    ],
    ids=["dp", "fsdp", "tp", "all-tied-remat", "xla"],
)
def test_the_loss_and_every_gradient_are_those_of_one_device(config, options, collectives):
    loss, gradients, compiled = loss_and_gradients(config, **options)
    one_loss, one_devices, _ = loss_and_gradients(config)
    assert loss == pytest.approx(one_loss, rel=1e-3)
    for gradient, expected in zip(gradients, one_devices, strict=True):
        assert np.linalg.norm(gradient - expected) < 0.05 * np.linalg.norm(expected)
        assert abs(gradient - expected).max() < 0.08 * abs(expected).max()
    assert hlo.collectives(compiled) == collectives


@pytest.mark.parametrize("precision", ["fp8", "mxfp4"])
def test_fsdp_gathers_a_layers_weights_quantised(precision):
    """`dp` splits the tokens alike, and gathers nothing."""
    config = dataclasses.replace(CONFIG, head_dim=64, width=256, mlp_width=256)
    options = {"precision": precision, "remat": True}
    loss, gradients, compiled = loss_and_gradients(config, fsdp=2, tp=2, **options)
    whole_loss, whole, _ = loss_and_gradients(config, dp=2, tp=2, **options)
    assert loss == whole_loss
    for gradient, expected in zip(gradients, whole, strict=True):
        assert abs(gradient - expected).max() <= 2**-7 * abs(expected).max()
    gathers = re.findall(r"= (\w+)\[(\d+),(\d+)\]\S* all-gather\(", compiled.as_text())
    wide = [int(rows) * int(columns) for dtype, rows, columns in gathers if dtype != "u8"]
    tables = [config.vocab_size // 2 * config.width] * 2
    assert [size for size in wide if size > 4] == tables  # the rest are FP8's scales


def test_with_remat_attention_runs_once_a_layer():
    compiled = loss_and_gradients(TIED, **EVERYTHING)[2]
    assert hlo.kernel_calls(compiled, "attention") == TIED.layers
    assert hlo.kernel_calls(compiled, "gemm_swiglu") == 2 * TIED.layers  # which is recomputed


QUICK = ("train", "--json", "--seq-len", 16, "--steps", 8)


def test_the_command_trains_and_saves_on_a_mesh_as_on_one_device(cli, no_sample):
    source = dataclasses.replace(checkpoint.find("tiny"), config=CONFIG)
    checkpoint.save(source, source.params(jax.random.key(1)), Path("start"))
    common = (*QUICK, "--model", "start", "--batch", 4, "--lr", 3e-3)
    alone = cli(*common, "--save", "alone").json()
    together = cli(*common, "--save", "together", "--mesh", "fsdp=4,tp=2").json()
    assert together["mesh"] == {"fsdp": 4, "tp": 2}
    np.testing.assert_allclose(together["losses"], alone["losses"], rtol=2e-3)
    weights = (checkpoint.find(name).params(None) for name in ("start", "alone", "together"))
    for start, expected, actual in zip(*map(jax.tree.leaves, weights), strict=True):
        assert np.linalg.norm(actual - expected) < 0.25 * np.linalg.norm(expected - start)


def test_random_weights_do_not_depend_on_the_mesh():
    source = dataclasses.replace(checkpoint.find("tiny"), config=CONFIG)
    parallel = Parallel(CONFIG, make_mesh({"fsdp": 4, "tp": 2}))
    key, shardings = jax.random.key(3), parallel.shardings(llama.param_shapes(CONFIG))
    split = parallel.arranged(source.params(key, shardings))
    assert split.layers[0].qkv.addressable_shards[0].data.shape == (128 // 8, 64)
    jax.tree.map(np.testing.assert_array_equal, parallel.on_the_host(split), source.params(key))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mesh 4", "is not like fsdp=4,tp=2"),
        ("--mesh fsdp=0", "is not like"),
        ("--mesh dp=2,dp=2", "at most once"),
        ("--mesh pp=2", "dp, fsdp and tp"),
        ("--mesh fsdp=16", "of 16 devices, but the run has 8"),
        ("--mesh tp=2", "KV heads is 1, which tp = 2 does not divide"),
        ("--mesh fsdp=3", "width is 128, which fsdp = 3 does not divide"),
        ("--mesh dp=2,fsdp=2 --batch 6", "--batch is 6, which dp x fsdp = 4"),
        ("--processes 2", "go together"),
        ("--coordinator nowhere", "is not HOST:PORT"),
        ("--timeout 5", "several --processes"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    jax.devices()  # with its eight devices, whatever the command asks for
    assert message in cli("train", *arguments.split()).refusal()
