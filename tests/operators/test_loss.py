"""What `linear_cross_entropy` promises beyond its cases: labels, accuracy, memory and meshes."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_aiter.loss import linear_cross_entropy
from jax_aiter.views import view
from support import cases, families, hlo, oracle
from support.case import BF16, F16, F32, assert_close, assert_solves, check, mapped, pose

mean_loss = functools.partial(linear_cross_entropy, reduction="mean")
EACH = cases.cross_entropy((4, 70), 48, 8, F32)
MEAN = cases.cross_entropy((4, 70), 48, 8, F32, reduction="mean")
both = pytest.mark.parametrize("case", [EACH, MEAN], ids=["none", "mean"])
on_the_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="no kernel differs here")


def solve(x, w, labels, dloss, *, transposed=False, **options):
    """Checks a call against the oracle. Returns its gradients, each with the right one."""
    (answer,), pull = oracle.linear_cross_entropy(x, w, labels, **options)

    def call(x, w):
        return linear_cross_entropy(x, view(w.T).T if transposed else w, labels, **options)

    loss, vjp = jax.vjp(call, x, w)
    assert_close(loss, answer)
    pairs = list(zip(vjp(dloss), pull(dloss), strict=False))
    for gradient, wanted in pairs:
        assert_close(gradient, wanted)
    return [(np.asarray(gradient, np.float64), wanted.value) for gradient, wanted in pairs]


def test_a_wrong_label_gives_nan_and_padding_does_not_spread(main_family):
    x, w, _ = pose(cases.cross_entropy(7, 16, 8)).operands
    labels = np.int32([3, -100, 16, -1, 2**31 - 1, -(2**31), 15])
    x = np.where((labels == -100)[:, None], np.nan, x).astype(BF16)
    dloss = np.where(labels == -100, np.nan, 1).astype(F32)
    (dx, _), (dw, _) = solve(x, w, labels, dloss)
    assert not dx[1:6].any()
    assert np.isfinite(dw).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("size", "dloss"), [(1, 1), (6, 1), (6, 2**-90), (60, 1)])
def test_losses_of_every_size(size, dloss, transposed, main_family):
    """Hopper first takes exponentials against the label's logit, which is then far too low."""
    x, w, labels = pose(cases.cross_entropy(300, 520, 40)).operands
    x, labels = (x * size).astype(BF16), abs(labels)
    labels[::7] = (x[::7].astype(F32) @ w.astype(F32).T).argmax(axis=1)  # and some are certain
    solve(x, w, labels, np.full(300, dloss, F32), transposed=transposed)


@pytest.mark.gpu
def test_a_vocabulary_of_many_tiles_for_each_processor():
    x, w, labels = pose(cases.cross_entropy(600, 40008, 1160)).operands
    solve(x, w, labels, F32(1), reduction="mean")


@on_the_cpu
@pytest.mark.parametrize("x64", [False, True])
def test_labels_of_any_integer_type(x64):
    x, w, _ = pose(cases.cross_entropy(3, 300, 8)).operands
    # Cast to the labels' type, -100 would be 156 and 2^32 - 100. Cast to int32, 2^32 would be 0.
    with jax.enable_x64(x64):
        for labels in [
            np.uint8([156, 255, 0]),
            np.uint32([2**32 - 100, 1, 2]),
            np.int64([2**32, -100, 2**32 - 100]),
            np.uint64([2**32 + 1, 2**32 - 100, 7]),
        ]:
            (answer,), _ = oracle.linear_cross_entropy(x, w, labels)
            assert_close(linear_cross_entropy(x, w, labels), answer)


@on_the_cpu
def test_the_mean_of_no_tokens_is_zero_and_that_with_a_wrong_label_is_nan():
    x, w, labels = pose(cases.cross_entropy(7, 16, 8)).operands
    for label in (-100, 16):
        solve(x, w, np.full_like(labels, label), F32(1), reduction="mean")


@on_the_cpu
def test_the_weights_gradient_loses_nothing_over_many_chunks():
    """Each of 100 chunks adds the same term, which a sum in bfloat16 would round 100 times."""
    x, w, labels = pose(cases.cross_entropy(512, 8, 8)).operands
    _, (dw, wanted) = solve(np.tile(x, (100, 1)), w, np.tile(labels, 100), F32(1), reduction="mean")
    assert np.linalg.norm(dw - wanted) < 2**-7 * np.linalg.norm(wanted)


@on_the_cpu
def test_float16_keeps_small_probabilities_for_a_scaled_loss():
    x, w, labels = pose(cases.cross_entropy(200, 2048, 8, F16)).operands
    solve(x, w, np.minimum(labels, 0), F32(2**14), reduction="mean")


@on_the_cpu
@pytest.mark.parametrize(("tokens", "depth", "share"), [(16384, 256, 0.1), (1024, 256, 0.8)])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_it_never_holds_all_the_logits(tokens, depth, share, reduction):
    vocabulary = 128256
    x, w = (jax.ShapeDtypeStruct((rows, depth), F32) for rows in (tokens, vocabulary))
    labels = jax.ShapeDtypeStruct((tokens,), np.int32)
    run = jax.value_and_grad(lambda *a: linear_cross_entropy(*a, reduction=reduction).sum(), (0, 1))
    compiled = jax.jit(run).lower(x, w, labels).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < share * tokens * vocabulary * 4


@on_the_cpu
@pytest.mark.parametrize(("moving", "products"), [((0, 1), 3), (0, 2), (1, 2)])
def test_the_mean_makes_its_logits_once_and_only_the_gradients_asked_for(moving, products):
    operands = pose(cases.cross_entropy(1100, 8, 8)).operands
    compiled = jax.jit(jax.value_and_grad(mean_loss, moving)).lower(*operands).compile()
    calls = sum(hlo.kernel_calls(compiled, f"gemm{x}") for x in ("", "_batched", "_cross_entropy"))
    assert calls == 2 * products  # for the first chunk, and in the loop over the others


@on_the_cpu
@both
def test_transforms(case):
    check(mapped(mapped(case, [0, None, 0], 2), [None, 0, None], 2))
    with families.PLAIN.selected():
        check(case.but(function=jax.checkpoint(case.function)))


@on_the_cpu
def test_a_transposed_weight():
    problem = pose(MEAN)
    x, w, labels = problem.operands
    loss, pull = jax.vjp(lambda x, kn: mean_loss(x, view(kn).T, labels), x, w.T)
    dx, dkn = pull(*problem.cotangents)
    assert_solves(problem, [loss], [dx, dkn.T])


def solve_on_a_mesh(case, axis_type, function, gathers=False):
    """The tokens are split along x, and the vocabulary along y and z."""
    problem = pose(case)
    mesh = jax.make_mesh((2, 2, 2), ("x", "y", "z"), axis_types=(axis_type,) * 3)
    specs = [[P("x"), P(("z", "y")), P("x")], [P("x") if case is EACH else P()]]
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    with jax.set_mesh(mesh):
        arguments = jax.device_put([problem.operands, problem.cotangents], shardings)
        compiled = jax.jit(case.but(function=function).differentiate).lower(*arguments).compile()
        assert_solves(problem, *compiled(*arguments))
    assert gathers or hlo.collectives(compiled) == {"all-reduce"}


@on_the_cpu
@both
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_mesh_splits_tokens_and_vocabulary_and_gathers_nothing(case, axis_type):
    solve_on_a_mesh(case, axis_type, case.function)


@on_the_cpu
@pytest.mark.parametrize(
    ("axis_type", "check_vma"),
    [(AxisType.Auto, True), (AxisType.Auto, False), (AxisType.Explicit, True)],
)
@both
def test_a_shard_map_splits_the_vocabulary(case, axis_type, check_vma):
    """On the explicit mesh it is manual in z alone, and the operator splits along the others."""
    tokens = P("x") if case is EACH and axis_type == AxisType.Auto else P()
    reduction = "none" if case is EACH else "mean"
    function = jax.shard_map(
        lambda *a: (linear_cross_entropy(*a, reduction=reduction, axis_name="z"),),
        in_specs=(tokens, P("z"), tokens),
        out_specs=(tokens,),
        axis_names={"z"} if axis_type == AxisType.Explicit else {"x", "y", "z"},
        check_vma=check_vma,
    )
    solve_on_a_mesh(case, axis_type, function, gathers=axis_type == AxisType.Auto)


def test_xla_multiplies_every_chunk_of_float32_at_its_highest_precision():
    """At the default, an NVIDIA GPU would round the operands to TF32."""
    x, labels = np.ones((1536, 256), F32), np.zeros(1536, np.int32)
    with families.PLAIN.selected():
        text = jax.jit(jax.grad(mean_loss, (0, 1))).lower(x, x[:48], labels).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


X, W, LABELS = np.ones((3, 8), BF16), np.ones((5, 8), BF16), np.zeros(3, np.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w": W.T}, ValueError, r"got x \[3, 8\], w \[8, 5\]"),
        ({"w": W[:0]}, ValueError, "the vocabulary is empty"),
        ({"labels": LABELS[:2]}, ValueError, r"labels has shape \[2\], but must have \[3\]"),
        ({"reduction": "sum"}, ValueError, "'none' or 'mean', not 'sum'"),
        ({"axis_name": "tp"}, ValueError, "inside a shard_map over 'tp'"),
        ({"w": W.astype(F32)}, TypeError, "w is float32"),
        ({"labels": LABELS.astype(F32)}, TypeError, "labels must be integers, not float32"),
        ({"labels": None}, TypeError, "labels must be an array"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index takes integers"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        linear_cross_entropy(**{"x": X, "w": W, "labels": LABELS, **changes})
