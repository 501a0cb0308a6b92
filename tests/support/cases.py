"""The cases of each operator. Every family runs the same ones.

Sizes lie on and to either side of the kernels' tiles and vectors. Hopper's GEMM has tiles of
128 x 256 x 64 in clusters of two. An H100 has 132 SMs, so the large cases give a persistent block
several tiles. Attention's cases are in `attention_cases`.
"""

import numpy as np

from jax_aiter import activation, layernorm, loss, rmsnorm
from jax_aiter import gemm as gemm_module
from jax_aiter import rope as rope_module
from support import oracle
from support.attention_cases import ATTENTION, LARGE_ATTENTION, TYPICAL_ATTENTION, heads_first
from support.case import BF16, F16, F32, Case, Input, make_case, normal, viewed
from support.mlp_cases import GATED_MLP, gated_mlp
from support.pointwise_cases import POINTWISE, TYPICAL_POINTWISE, sigmoid


def gemm(rows, n, k, dtype=BF16, *, sanitize=False, **options) -> Case:
    leading = rows if isinstance(rows, tuple) else (rows,)
    inputs = [Input((*leading, k), dtype), Input((n, k), dtype)]
    return make_case("gemm", gemm_module.gemm, oracle.gemm, inputs, options, sanitize)


def affine_gemm(
    rows, n, k, dtype=BF16, added="", *, batch=False, sanitize=False, **options
) -> Case:
    """`added` names the operands after b. In a batch, `rows` is (B, M)."""
    leading = rows if isinstance(rows, tuple) else (rows,)
    inputs = [Input((*leading, k), dtype), Input((*leading[:batch], n, k), dtype)]
    shapes = {"c": (*leading, n), "bias": (n,)}
    options |= {name: Input(shapes[name], dtype) for name in added.split()}
    return make_case("affine_gemm", gemm_module.gemm, oracle.gemm, inputs, options, sanitize)


def rms_norm(shape, dtype=BF16, gamma=None, *, add=False, scale=1, sanitize=False, **options):
    name = "rms_norm_with_add" if add else "rms_norm"
    inputs = [Input(shape, dtype, normal(scale))] * (1 + add) + [Input(shape[-1:], gamma or dtype)]
    function, reference = getattr(rmsnorm, name), getattr(oracle, name)
    return make_case(name, function, reference, inputs, options, sanitize=sanitize)


def layer_norm(
    shape, dtype=BF16, gamma=None, beta=None, *, add=False, mean=0, sanitize=False, **options
):
    name = "layer_norm_with_add" if add else "layer_norm"
    rows = [Input(shape, dtype, lambda rng, size: mean + normal()(rng, size))] * (1 + add)
    weights = [Input(shape[-1:], kind or dtype) for kind in (gamma, beta or gamma)]
    function, reference = getattr(layernorm, name), getattr(oracle, name)
    case = make_case(name, function, reference, rows + weights, options, sanitize)
    return case.but(f"mean{mean}" if mean else "")


def softmax(shape, dtype=BF16, *, scale=2, masked=False, sanitize=False) -> Case:
    """With `masked`, the first half of each row is -inf."""

    def draw(rng, size):
        x = normal(scale)(rng, size)
        x[..., : masked * size[-1] // 2] = -np.inf
        return x

    inputs = [Input(shape, dtype, draw)]
    return make_case("softmax", activation.softmax, oracle.softmax, inputs, {}, sanitize)


def cross_entropy(rows, vocabulary, k, dtype=BF16, *, sanitize=False, **options) -> Case:
    """A fifth of the tokens are ignored."""
    leading = rows if isinstance(rows, tuple) else (rows,)

    def labels(rng, shape):
        drawn = rng.integers(vocabulary, size=shape)
        return np.where(rng.random(shape) < 0.2, options.get("ignore_index", -100), drawn)

    inputs = [
        Input((*leading, k), dtype),
        Input((vocabulary, k), dtype, normal(2 / max(k, 1) ** 0.5)),
        Input(leading, np.int32, labels, differentiable=False),
    ]
    function, reference = loss.linear_cross_entropy, oracle.linear_cross_entropy
    return make_case("cross_entropy", function, reference, inputs, options, sanitize)


def silu(shape, dtype=BF16, *, scale=2, sanitize=False) -> Case:
    inputs = [Input(shape, dtype, normal(scale)), Input(shape, dtype)]
    return make_case("silu", activation.silu_and_mul, oracle.silu_and_mul, inputs, {}, sanitize)


def fused_silu(shape, dtype=BF16, *, sanitize=False) -> Case:
    *rows, width = shape
    halves = viewed(
        silu(shape, dtype, sanitize=sanitize),
        "fused",
        [(*rows, 2 * width)],
        lambda x: (x[..., :width], x[..., width:]),
    )
    return halves.but(function=lambda x: (activation.silu_and_mul(x),))


def rope(shape, rotary, dtype=BF16, positions=None, *, stray=False, sanitize=False, **options):
    """`positions` is their shape. With `stray`, some lie outside the tables. With `kv_heads`, it is
    `rope_qkv`."""
    rows = shape[-3] + 3
    extremes = [-(2**31), -1, rows, 2**31 - 1] if stray else []
    table = Input((rows, rotary // 2), F32, lambda rng, size: rng.uniform(-1, 1, size), False)
    inputs = [Input(shape, dtype), table, table]
    if positions is not None:
        choices = [*range(rows), *extremes]
        inputs.append(
            Input(positions, np.int32, lambda rng, size: rng.choice(choices, size), False)
        )
    name = "rope_qkv" if "kv_heads" in options else "rope"
    function, reference = getattr(rope_module, name), getattr(oracle, name)
    case = make_case(name, function, reference, inputs, options, sanitize=sanitize)
    return case.but("stray" if stray else "positions" if positions is not None else "")


def transposed_weight(case: Case) -> Case:
    a, (*batch, n, k) = (x.shape for x in case.inputs[:2])
    return viewed(case, "kn", [a, (*batch, k, n)], lambda a, b: (a, b.mT))


GEMM = [
    gemm(1, 1, 1),
    gemm(1, 520, 264),
    gemm(5, 3, 1031, F16, sanitize=True),
    gemm(300, 1, 70),
    gemm(128, 256, 64),
    gemm(127, 255, 63, F16),
    gemm(129, 257, 65, sanitize=True),
    gemm(136, 264, 72, F16, sanitize=True),
    gemm(384, 520, 328),
    gemm(40, 24, 72, out_dtype="float32"),
    gemm(72, 37, 40, F16, out_dtype="float32", sanitize=True),
    gemm((), 24, 40),
    gemm((2, 3, 20), 48, 56, F16),
    gemm(0, 8, 8),
    gemm(8, 0, 8),
    gemm(8, 16, 0, sanitize=True),
    transposed_weight(gemm((2, 100), 264, 136, sanitize=True)),
    transposed_weight(gemm(33, 35, 37, F16)),
    viewed(gemm(200, 136, 72), "km-kn", [(72, 200), (72, 136)], lambda a, b: (a.T, b.T)),
    viewed(gemm(264, 280, 136, F16), "km", [(136, 264)], lambda a: (a.T,)),
    viewed(gemm((3, 8), 16, 24), "km", [(24, 3, 8)], lambda a: (a.transpose(1, 2, 0),)),
    viewed(gemm((8, 3), 16, 24), "reversed", [(24, 3, 8)], lambda a: (a.T,)),
    viewed(
        gemm(130, 72, 80, sanitize=True),
        "aligned-windows",
        [(140, 104), (80, 96)],
        lambda a, b: (a[8:138, 16:96], b[8:, :80]),
    ),
    viewed(
        gemm(40, 24, 64, F16),
        "odd-windows",
        [(43, 72), (67, 29)],
        lambda a, b: (a[3:, 1:65], b[1:-2, 5:].T),
    ),
    viewed(gemm((3, 5), 8, 16), "uneven-rows", [(3, 7, 16)], lambda a: (a[:, 2:],)),
]
# The C tests go through the tiles, the layouts and each term alone.
AFFINE_GEMM = [
    affine_gemm((2, 36), 136, 72, BF16, "c bias", alpha=0.5, beta=-2, out_dtype="float32"),
    affine_gemm((), 24, 40, F16, "bias"),
    affine_gemm(8, 16, 0, BF16, "c bias"),
    affine_gemm((3, 67), 21, 19, F16, "c", batch=True, alpha=3, out_dtype="float32", sanitize=True),
    affine_gemm((0, 4), 8, 8, BF16, "bias", batch=True),
    viewed(
        affine_gemm(72, 24, 40, alpha=-3), "km-kn", [(40, 72), (40, 24)], lambda a, b: (a.T, b.T)
    ),
    viewed(
        affine_gemm((3, 72), 24, 16, batch=True),
        "batch-inside",
        [(72, 3, 16), (16, 3, 24)],
        lambda a, b: (a.transpose(1, 0, 2), b.transpose(1, 2, 0)),
    ),
    viewed(
        affine_gemm((2, 5), 7, 9, BF16, "c bias", batch=True),
        "windows",
        [(2, 9, 6), (7, 9, 2), (2, 7, 5), (10,)],
        lambda a, b, c, bias: (a.mT[:, 1:], b.transpose(2, 0, 1), c.mT, bias[3:]),
    ),
]
LARGE_GEMM = [
    gemm(2312, 4104, 200),
    gemm(2304, 136, 4096, F16),
    transposed_weight(gemm(136, 4352, 2176)),
    gemm(1025, 771, 2051),
]

RMS_NORM = [
    rms_norm((3, 1)),
    rms_norm((7,), F32),
    rms_norm((5, 8), F16, add=True),
    rms_norm((2, 3, 31), BF16, F32, sanitize=True),
    rms_norm((9, 33), F32, BF16, add=True),
    rms_norm((70, 128), F16, BF16),
    rms_norm((6, 255), add=True, sanitize=True),
    rms_norm((6, 576), BF16, F32, add=True),
    rms_norm((7, 769), F16),
    rms_norm((5, 1024), F32, add=True, sanitize=True),
    rms_norm((19, 4096), sanitize=True),
    rms_norm((19, 4096), add=True),
    rms_norm((3, 4104), F16, F32, add=True),
    rms_norm((3, 8192), F32),
    rms_norm((3, 16385), add=True),
    rms_norm((3, 65544), sanitize=True),
    rms_norm((2, 70001), F32, F16, add=True),
    rms_norm((4, 64), epsilon=0.5),
    rms_norm((4, 40), add=True, gemma_norm=True),
    rms_norm((4, 72), F32, epsilon=0.0, scale=1e-4),
    rms_norm((4, 80), F16, scale=3000),  # squares that overflow float16
    rms_norm((4, 88), scale=0),
    rms_norm((0, 16), add=True, sanitize=True),
    rms_norm((3, 0)),
    viewed(rms_norm((2, 5, 64)), "aligned-window", [(2, 5, 96)], lambda x: (x[..., 16:80],)),
    viewed(
        rms_norm((5, 64), add=True),
        "odd-windows",
        [(6, 67), (64, 5), (70,)],
        lambda x, residual, gamma: (x[1:, 3:], residual.T, gamma[1:65]),
    ),
    viewed(rms_norm((3, 2, 16)), "swapped-rows", [(2, 3, 16)], lambda x: (x.transpose(1, 0, 2),)),
]
LARGE_RMS_NORM = [
    rms_norm((70001, 24), F16, F32, add=True),
    rms_norm((1100, 4096), BF16, F32, add=True),
    rms_norm((2500, 1001)),
]

# The C tests go through the widths and the layouts.
LAYER_NORM = [
    layer_norm((1,), F16),
    layer_norm((2, 3, 31), F16, F32, BF16, add=True, epsilon=0.5, sanitize=True),
    layer_norm((5, 4096), mean=50, sanitize=True),
    layer_norm((5, 769), F32, mean=100000),
    layer_norm((2, 65544), F32, mean=100000, add=True),
    layer_norm((0, 16)),
    layer_norm((3, 0)),
]
SOFTMAX = [
    softmax((2, 3, 31), F16, sanitize=True),
    softmax((9, 264), F32, scale=40),  # shares near 1, and exponentials that underflow
    softmax((2, 65544), masked=True, sanitize=True),
    softmax((3, 0)),
    viewed(softmax((5, 64)), "window", [(5, 96)], lambda x: (x[:, 16:80],)),
]
# Rows of several chunks, enough that a block takes a whole one, and pieces of several chunks.
LARGE_SWEEPS = [layer_norm((128, 16392), mean=4), softmax((1, 2100001), F32)]

SILU = [
    silu((1,)),
    silu((3, 7), F32),
    silu((2, 3, 64), F16),
    silu((5, 1025), sanitize=True),
    silu((3, 14336), sanitize=True),
    silu((9, 264), F32, scale=40),  # exponentials that overflow and underflow
    silu((0, 8)),
    silu((3, 0)),
    fused_silu((2, 5, 128), sanitize=True),
    fused_silu((7, 33), F16, sanitize=True),
    fused_silu((4, 1), F32),
    fused_silu((4, 0)),
    viewed(silu((6, 40)), "windows", [(8, 48), (40, 6)], lambda g, u: (g[2:, 1:41], u.T)),
    viewed(fused_silu((6, 16)), "window", [(6, 48)], lambda x: (x[:, 8:40],)),
    viewed(fused_silu((6, 16)), "transposed", [(32, 6)], lambda x: (x.T,)),
]
LARGE_SILU = [silu((70001, 9), F16), fused_silu((600, 4104))]

ROPE = [
    rope((1, 1, 2), 2),
    rope((2, 9, 4, 128), 128, sanitize=True),
    rope((2, 9, 3, 64), 64, F16, (2, 9), is_neox=False, sanitize=True),
    rope((2, 3, 5, 2, 32), 32, F32, (5,)),
    rope((2, 3, 5, 2, 16), 16, BF16, (2, 1, 5), is_neox=False),
    rope((2, 7, 2, 192), 64, nope_first=True),
    rope((2, 7, 2, 80), 32, F32, is_neox=False, nope_first=True),
    rope((7, 3, 96), 24, F16),
    rope((2, 7, 3, 37), 22, BF16, (2, 7), nope_first=True, sanitize=True),
    rope((7, 1, 37), 34, F32, is_neox=False),
    rope((2, 3, 1, 1040), 1040),
    rope((2, 4, 2, 8), 0),
    rope((8, 5, 2, 72), 64, BF16, (8, 5), stray=True, sanitize=True),
    rope((8, 5, 2, 7), 6, F32, (8, 5), stray=True, is_neox=False),
    rope((0, 4, 2, 8), 8),
    rope((2, 0, 2, 8), 8, BF16, (2, 0)),
    viewed(rope((2, 9, 4, 64), 64), "heads", [(2, 9, 8, 64)], lambda x: (x[:, :, 2:6],)),
    viewed(rope((2, 9, 4, 64), 64), "odd-window", [(2, 9, 4, 65)], lambda x: (x[..., 1:],)),
    viewed(rope((2, 9, 4, 16), 16), "bhsd", [(2, 4, 9, 16)], heads_first),
    rope((2, 9, 8, 128), 128, kv_heads=2, sanitize=True),
    rope((7, 3, 37), 22, F16, (7,), kv_heads=1, is_neox=False, nope_first=True),
    rope((2, 5, 2, 8), 8, F32, (2, 5), stray=True, kv_heads=1),  # v has no position
    rope((3, 2, 8), 8, kv_heads=0),
]
LARGE_ROPE = [rope((2, 600, 32, 128), 128), rope((70001, 1, 8), 8, F16, (70001,))]

CROSS_ENTROPY = [
    cross_entropy((3, 47), 264, 24, reduction="mean", sanitize=True),  # two chunks, one padded
    cross_entropy(1100, 37, 8, F16, ignore_index=5, sanitize=True),  # three
    cross_entropy(5, 1, 3, F32),
    cross_entropy(0, 8, 8, reduction="mean"),
]

SMALL = CROSS_ENTROPY + GEMM + ATTENTION + RMS_NORM + LAYER_NORM + SOFTMAX + SILU + POINTWISE + ROPE
SMALL += AFFINE_GEMM + GATED_MLP
LARGE = LARGE_GEMM + LARGE_ATTENTION + LARGE_RMS_NORM + LARGE_SWEEPS + LARGE_SILU + LARGE_ROPE

# One for each way in which operands reach a kernel, to put under the transforms.
TYPICAL = [
    gemm((2, 8), 24, 16, F16),
    transposed_weight(gemm(8, 24, 16, F16)),
    gemm(8, 24, 16, out_dtype="float32"),
    affine_gemm(8, 24, 16, F16, "c bias", alpha=0.5, beta=2),
    affine_gemm((2, 8), 24, 16, F16, batch=True),
    *TYPICAL_ATTENTION,
    rms_norm((2, 4, 24), F16, F32),
    rms_norm((8, 24), F32, add=True),
    rms_norm((4, 24), F32, add=True, gemma_norm=True),
    layer_norm((2, 4, 24), F32),
    layer_norm((4, 24), F32, add=True),
    softmax((4, 24), F32),
    silu((4, 24), F32),
    fused_silu((4, 12), F16),
    *TYPICAL_POINTWISE,
    sigmoid((4, 12), F32, scale=2),
    rope((2, 6, 2, 16), 8, F32, (2, 6)),
    rope((2, 6, 4, 16), 8, F32, kv_heads=1),
    gated_mlp(8, 16, 24, 8, F16, stacked=True),
    gated_mlp(8, 16, 24, 8, F16, keep_hidden=True),
]
