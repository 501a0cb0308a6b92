"""The real MaxText on our kernels. It is imported by fixtures, so collection does not need it."""

import contextlib
import functools
import importlib
import json
import math
import re
import runpy
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_aiter import maxtext, target
from jax_aiter.gemm import gemm, gemm_fp8_bf16
from jax_aiter.gemm_fp4 import Fp4Recipe, gemm_fp4_bf16
from jax_aiter.maxtext import _mlp
from jax_aiter.maxtext._selection import Selection
from jax_aiter.views import view
from support import hlo

pytestmark = [pytest.mark.maxtext, pytest.mark.usefixtures("quick_compiles")]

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
BF16_KERNELS = {"gemm", "attention", "attention_backward"}
MLP_KERNELS = {"gemm", "gemm_swiglu", "gemm_swiglu_backward"}
TILED = {"num_vocab_tiling": 2}
NETWORK_EVENTS = {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"}


@pytest.fixture(scope="module")
def mt(tmp_path_factory):
    """MaxText's modules, cut off from the cloud. Python's sockets refuse, and fail the tests."""
    attempts, is_guarding = [], True

    def guard(event, arguments):
        if is_guarding and event in NETWORK_EVENTS:
            attempts.append((event, arguments))
            raise OSError("these tests use no network")

    def reraise(error):
        raise error

    sys.addaudithook(guard)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DECOUPLE_GCLOUD", "TRUE")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.delenv("AITER_FP4_ATTN", raising=False)
        patch.chdir(tmp_path_factory.mktemp("maxtext"))
        names = "configs.pyconfig", "layers.attention_op", "layers.linears", "layers.nnx_decoders"
        modules = {x.split(".")[1]: importlib.import_module(f"maxtext.{x}") for x in names}
        # MaxText's own handler writes to /dev/termination-log.
        patch.setattr(modules["pyconfig"], "_handle_config_exception", reraise)
        yield types.SimpleNamespace(**modules, nnx=importlib.import_module("flax.nnx"))
    is_guarding = False
    assert not attempts


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    maxtext.disable()


def arguments(**settings):
    keys = {**LOCAL, **LLAMA, "base_output_directory": "output", **settings}
    return [f"{name}={value}" for name, value in keys.items()]


def train(folder, **settings):
    """The losses of `python -m jax_aiter.maxtext`, and the operators whose kernels it ran."""
    metrics = folder / "metrics.json"
    with pytest.MonkeyPatch.context() as patch, target.record() as kernels:
        command = arguments(base_output_directory=folder, metrics_file=metrics, **settings)
        patch.setattr(sys, "argv", ["", *command])
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("jax_aiter.maxtext", run_name="__main__")
    assert not ended.value.code
    assert all(choice.family == "cpu" for choice in kernels)
    losses = [json.loads(line)["learning/loss"] for line in metrics.read_text().splitlines()]
    print(settings, np.round(losses, 4).tolist())
    return np.array(losses), {choice.operator for choice in kernels}


def of_loss(operators):
    return {name for name in operators if "cross_entropy" in name}


@pytest.fixture(scope="module")
def own_losses(mt, tmp_path_factory):
    losses, operators = train(tmp_path_factory.mktemp("own"), attention="dot_product")
    assert not operators
    assert len(losses) == LLAMA["steps"]
    assert losses[-1] < losses[0] / 2
    return losses


def test_bf16_training_follows_maxtexts_own(own_losses, tmp_path):
    losses, operators = train(tmp_path, attention="aiter_flash", quantization="aiter_bf16")
    assert operators == BF16_KERNELS | MLP_KERNELS
    np.testing.assert_allclose(losses, own_losses, rtol=0.01)


@pytest.mark.parametrize(
    ("settings", "cast", "lag"),
    [
        ({"quantization": "aiter_fp4", "remat_policy": "minimal_with_context"}, "cast_mxfp4", 0.1),
        ({"quantization": "aiter_fp8", "shard_mode": "explicit"} | TILED, "cast_fp8", 0.02),
    ],
    ids=["fp4", "fp8-explicit-tiled"],
)
def test_quantised_training_follows_maxtexts_own(own_losses, tmp_path, settings, cast, lag):
    """The model learns one batch by heart, so the lag is a share of the whole fall in the loss."""
    losses, operators = train(tmp_path, attention="aiter_flash", **settings)
    if "num_vocab_tiling" in settings:
        assert of_loss(operators)
        operators -= {*of_loss(operators), "gemm_batched"}
    assert operators == {*BF16_KERNELS, cast, "gemm_scaled"}
    np.testing.assert_allclose(losses, own_losses, atol=lag * np.ptp(own_losses), rtol=0)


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


@pytest.mark.parametrize(
    "case",
    [
        {"kind": "global"},
        {"kind": "full"},
        {"kind": "mla"},
        {"kind": "local_sliding", "options": {"sliding_window_size": 5}},
        {"options": {"attn_logits_soft_cap": 2.0}, "has_sinks": True},
    ],
    ids=["global", "full", "mla", "sliding", "cap-and-sinks"],
)
def test_attention_equals_maxtexts_own_in_float32(mt, case):
    expected, _ = attend(mt, dtype=jnp.float32, attention="dot_product", **case)
    maxtext.enable()
    results, operators = attend(mt, attention="aiter_flash", **case)
    assert {"attention", "attention_backward"} <= operators
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, reference, atol=2**-6 * np.abs(reference).max())


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"kind": "chunk", "options": {"chunk_attn_window_size": 8}}, "attention_type=chunk"),
        ({"dtype": jnp.float32}, "float32 queries"),
    ],
    ids=["chunk", "float32"],
)
def test_other_attention_goes_to_maxtext(mt, monkeypatch, case, reason):
    expected, _ = attend(mt, attention="dot_product", **case)
    maxtext.enable()
    with pytest.raises(target.FallbackError, match=reason):
        attend(mt, attention="aiter_flash", **case)
    monkeypatch.delenv("JAX_AITER_STRICT")
    with pytest.warns(target.FallbackWarning, match=reason):
        results, operators = attend(mt, attention="aiter_flash", **case)
    assert not operators
    np.testing.assert_equal(results, expected)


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


def rotated_fp4(a, b):
    return gemm_fp4_bf16(a, b, recipe=Fp4Recipe(hadamard="all"))


FP4, FP8 = {"quantization": "aiter_fp4"}, {"quantization": "aiter_fp8"}
MLP, HEAD = ("embed", "mlp"), ("embed_vocab", "vocab")
QUERY, OUT = ("embed_attn", "q_heads", "kv"), ("heads", "kv", "embed_attn")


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


BF16, STACKED, EXPLICIT = (
    {"quantization": "aiter_bf16"},
    {"fused_mlp": True},
    {"shard_mode": "explicit"},
)
FSDP = {"ici_fsdp_parallelism": 8, "ici_tensor_parallelism": 1}
FSDP_2D = {"ici_tensor_parallelism": 1, "ici_fsdp_transpose_parallelism": 2}


@functools.cache
def config_and_mesh(**settings):
    """Reading a configuration takes longer than tracing a block. `enable` alone selects here."""
    config = importlib.import_module("maxtext.configs.pyconfig").initialize(
        ["", *arguments(**settings)]
    )
    return config, importlib.import_module("maxtext.utils.maxtext_utils").get_mesh_from_config(
        config
    )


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


def assert_agree(results, expected):
    for result, reference in zip(results, expected, strict=True):
        assert jax.typeof(result) == jax.typeof(reference)
        bound = 2**-6 * np.abs(np.float32(reference)).max()
        np.testing.assert_allclose(np.float32(result), np.float32(reference), atol=bound)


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


def test_attention_rolls_back_alone_and_settings_may_be_in_a_file(mt, tmp_path):
    file = tmp_path / "ours.yml"
    file.write_text("base_config: base.yml\nattention: aiter_flash\nquantization: aiter_bf16\n")
    maxtext.enable()
    mt.pyconfig.initialize(["", str(file), *arguments()])
    assert with_gradients(*dense(mt, MLP))[1] == {"gemm"}
    settings = {"attention": "aiter_flash", "quantization": "aiter_bf16", "aiter_attention": False}
    assert not attend(mt, **settings)[1]
    assert with_gradients(*dense(mt, MLP))[1] == {"gemm"}


def test_disable_undoes_enable_even_for_a_compiled_function(mt):
    apply, x, w = dense(mt, MLP)
    compiled, own_call = jax.jit(apply), mt.linears.DenseGeneral.__call__
    own = compiled(x, w)
    maxtext.enable(**FP8)
    maxtext.enable(**FP4)
    assert not np.array_equal(compiled(x, w), own)
    maxtext.disable()
    np.testing.assert_array_equal(compiled(x, w), own)
    assert mt.linears.DenseGeneral.__call__ is own_call
    with pytest.raises(ValueError, match="aiter_fp4"):
        mt.pyconfig.initialize(["", *arguments(**FP4)])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantization": "aiter_fp6"}, "aiter_bf16, aiter_fp8, aiter_fp4; not 'aiter_fp6'"),
        ({"attention": "aiter"}, "aiter_flash; not 'aiter'"),
        ({"aiter_attention": "maybe"}, "true or false, not 'maybe'"),
        ({"quantization": "int8"}, "quantization=int8 .* clashes"),
    ],
)
def test_bad_settings_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        Selection(**FP4).configured(keys)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (types.SimpleNamespace(__version__="9.9"), "MaxText 9.9 is installed, but the hooks fit"),
        (None, "MaxText is not installed"),
    ],
)
def test_an_unknown_or_missing_maxtext_is_refused(monkeypatch, module, message):
    monkeypatch.setitem(sys.modules, "maxtext", module)
    with pytest.raises(ImportError, match=message):
        maxtext.enable()
    with pytest.raises(SystemExit, match=f"{message}.*pip install maxtext=={maxtext.VERSIONS[-1]}"):
        runpy.run_module("jax_aiter.maxtext", run_name="__main__")
