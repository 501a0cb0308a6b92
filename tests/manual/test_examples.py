"""Runs each block of Python in the manual, as it stands there, and parses each command.

A block may use names that its text explains, and may only define a function. So each runs between
code that gives those names and code that uses what it made.
"""

import contextlib
import re
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_aiter import cli
from manual import markdown
from support.nnx import import_nnx

COMMON = """
import jax, jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jax_aiter.gemm import gemm
from jax_aiter.gemm_fp4 import gemm_fp4_bf16
from jax_aiter.kv_cache import reshape_and_cache
from jax_aiter.mha import flash_attn_func, flash_attn_varlen
from jax_aiter.moe import fused_moe, fused_topk
from jax_aiter.paged_attention import paged_attention
key = jax.random.key(0)
"""
EXPERTS = "x, w1, w2 = normal(4, 16), normal(16, 32, 16), normal(16, 16, 16)"
CACHE = """
q = k = v = normal(2, 2, 16)
caches, block_tables = (normal(4, 8, 2, 16),) * 2, jnp.array([[0], [1]])
"""
# For each block of a page: the code before it, and an expression for its result.
AROUND = {
    "README.md": [("", "loss(w / 20, x)")],
    "attention.md": [
        (
            "q = k = v = normal(1, 8, 2, 16); "
            "documents, sinks = jnp.zeros((1, 8), int), jnp.ones(2)",
            "out",
        ),
        ("q = k = v = normal(2048, 1, 16)", "out"),
        None,  # one line of a shard_map's body
    ],
    "distributed.md": [
        (
            "mesh, length = mesh_of(data=1, cp=2), 16; tokens = ids = jnp.zeros((1, 16), int)",
            "jax.jit(attend)(*[normal(1, 16, 2, 16)] * 3, ids)",
        ),
        ("", "total[0, 0]"),
    ],
    "flax.md": [
        ("from flax import linen, nnx; rngs, x = nnx.Rngs(0), normal(1, 4, 4096)", "y"),
    ],
    "loss.md": [("", "value, dx, dw")],
    "maxtext.md": [None],  # maxtext_hooks/ has its calls
    "moe.md": [
        (f"{EXPERTS}; router = normal(16, 16)", "out"),
        ("logits, bias = normal(4, 64), jnp.zeros(64)", "logits"),
        (
            f"{EXPERTS}; stack.enter_context(jax.set_mesh(mesh_of(tp=2)))",
            "jax.jit(layer)(x, w1.reshape(16, 2, 16, 16), w2, *fused_topk(x, 2))",
        ),
    ],
    "operators.md": [
        ("x, w, qkv = normal(4, 8), normal(8, 16), normal(1, 4, 48, 16)", "y, out"),
        ("step = gemm; shapes = arrays = [normal(72, 16)] * 2", "len(kernels[0].kernel)"),
    ],
    "pointwise.md": [("gate_up, scale = normal(4, 16), normal(8)", "scaled")],
    "quantization.md": [
        ("x = w = normal(128, 128)", "y"),
        ("mesh = mesh_of(fsdp=2)", "jax.jit(layer)(normal(64, 64), normal(64, 64))"),
        ("x, w, gamma = normal(4, 32), normal(8, 32), normal(32)", "y"),
    ],
    "serving.md": [
        (
            f"{CACHE}S, slots, context_lens = 8, jnp.array([0, 8]), jnp.array([1, 1])\n"
            "project, finish = lambda x, _: (x, x, x), lambda x, out, _: x + out",
            "lax.scan(layer, (q, caches), (None, jnp.array([0, 2])))[0]",
        ),
        (CACHE, "decode(tuple(map(jnp.copy, caches)), q, k, v, block_tables, jnp.array([0, 3]))"),
        ("q, kv_buffer = normal(3, 2, 576), normal(8, 64, 1, 576)", "out"),
    ],
}
BLOCKS = [
    pytest.param(page, block, around, id=f"{page.name}-{index}")
    for page in markdown.PAGES
    for index, (block, around) in enumerate(
        zip(markdown.code(page, "python"), AROUND.get(page.name, []), strict=True)
    )
    if around
]


def normal(*shape):
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape), jnp.bfloat16)


def mesh_of(**sizes):
    devices = np.array(jax.devices()[: np.prod(list(sizes.values()))])
    return jax.sharding.Mesh(devices.reshape(*sizes.values()), tuple(sizes))


@pytest.mark.parametrize(("page", "block", "around"), BLOCKS)
def test_example(page, block, around):
    before, result = around
    if "nnx" in before:
        import_nnx()
    with contextlib.ExitStack() as stack:
        names = {"normal": normal, "mesh_of": mesh_of, "stack": stack}
        exec(COMMON + before if before else "import jax, jax.numpy as jnp", names)
        exec(compile(block, page, "exec"), names)
        results = jax.tree.leaves(eval(result, names))
    assert all(np.isfinite(np.asarray(x, np.float32)).all() for x in results)


COMMANDS = [
    command
    for page in markdown.PAGES
    for block in markdown.code(page, "sh")
    for command in re.findall(r"^jax-aiter (.*)", block.replace("\\\n", " "), re.MULTILINE)
]


def test_every_command_parses():
    assert COMMANDS
    for command in COMMANDS:
        with_values = re.sub(r"\$\w+", "0", command)
        cli._parser().parse_args(shlex.split(with_values, comments=True))
