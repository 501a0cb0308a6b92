"""Settings for a tiny MaxText, and its layers as plain functions."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np

from jax_aiter import target

LOCAL = {
    "run_name": "test",
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "dataset_type": "synthetic",  # needs no tokenizer
    "enable_checkpointing": False,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "enable_tensorboard": False,
    "jax_cache_dir": "''",
    "log_config": False,
}
LLAMA = {
    "decoder_block": "llama2",
    "base_emb_dim": 128,
    "base_mlp_dim": 256,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 2,
    "head_dim": 32,
    "base_num_decoder_layers": 2,
    "vocab_size": 512,
    "max_target_length": 128,
    "per_device_batch_size": 1,
    "packing": True,
    "max_segments_per_seq": 4,
    "enable_dropout": False,
    "steps": 12,
    "learning_rate": 3e-3,
    "ici_fsdp_parallelism": 4,
    "ici_tensor_parallelism": 2,
}
MLP_KERNELS = {"gemm", "gemm_swiglu", "gemm_swiglu_backward"}
TILED = {"num_vocab_tiling": 2}
BF16, FP8, FP4 = ({"quantization": f"aiter_{name}"} for name in ("bf16", "fp8", "fp4"))
MLP = ("embed", "mlp")


def arguments(**settings):
    keys = {**LOCAL, **LLAMA, "base_output_directory": "output", **settings}
    return [f"{name}={value}" for name, value in keys.items()]


@functools.cache
def config_and_mesh(**settings):
    """Reading a configuration takes longer than tracing a block. `enable` alone selects here."""
    config = importlib.import_module("maxtext.configs.pyconfig").initialize(
        ["", *arguments(**settings)]
    )
    return config, importlib.import_module("maxtext.utils.maxtext_utils").get_mesh_from_config(
        config
    )


def of_loss(operators):
    return {name for name in operators if "cross_entropy" in name}


def normal(seed, *shape, dtype=jnp.bfloat16):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def with_gradients(function, *operands):
    """The result and all gradients in float32, and the operators that gave them."""

    def both(*operands):
        out, pull_back = jax.vjp(function, *operands)
        return out, *pull_back(normal(9, *out.shape, dtype=out.dtype))

    with target.record() as kernels:
        results = jax.jit(both)(*operands)
    return [np.float32(x) for x in results], {choice.operator for choice in kernels}


def assert_agree(results, expected):
    for result, reference in zip(results, expected, strict=True):
        assert jax.typeof(result) == jax.typeof(reference)
        bound = 2**-6 * np.abs(np.float32(reference)).max()
        np.testing.assert_allclose(np.float32(result), np.float32(reference), atol=bound)


def attend(mt, kind="global", dtype=jnp.bfloat16, has_sinks=False, options=None, **settings):
    """One `AttentionOp` over packed rows with padding. Every type gets the same values."""
    config = mt.pyconfig.initialize(["", *arguments(**settings)])
    devices = np.reshape(jax.devices()[:1], [1] * len(config.mesh_axes))
    op = mt.attention_op.AttentionOp(
        config,
        jax.sharding.Mesh(devices, config.mesh_axes),
        config.attention,
        max_target_length=48,
        num_query_heads=4,
        num_kv_heads=2,
        attention_type=mt.attention_op.AttentionType(kind),
        **options or {},
    )
    ids = np.int32([[1] * 20 + [2] * 21 + [0] * 7, [1] * 5 + [2] * 43])
    operands = normal(0, 2, 48, 4, 32) / 4, normal(1, 2, 48, 2, 32), normal(2, 2, 48, 2, 32)
    return with_gradients(
        lambda q, k, v, sinks=None: op(q, k, v, ids, None, "train", sinks=sinks),
        *(x.astype(dtype) for x in [*operands, *[normal(3, 4)] * has_sinks]),
    )


def dense(mt, axes, summed=(128,), free=(64,), dtype=jnp.bfloat16):
    """A `DenseGeneral` as a function of its input and its weight, and those two."""
    last = range(-len(summed), 0)
    layer = mt.linears.DenseGeneral(
        summed, free, last, dtype=dtype, kernel_axes=(), rngs=mt.nnx.Rngs(0)
    )
    layer.kernel_axes = axes  # after the weight is made, as it would then need a mesh
    graph, state = mt.nnx.split(layer)

    def apply(x, w):
        return mt.nnx.merge(graph, jax.tree.map(lambda _: w, state))(x)

    return apply, normal(0, 2, 64, *summed, dtype=dtype), normal(1, *summed, *free, dtype=dtype)
