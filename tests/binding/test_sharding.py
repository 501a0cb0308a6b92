"""Every operator on eight devices: the right values, and no collective that is not due."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_aiter.mha import flash_attn_func, flash_attn_varlen_raw
from jax_aiter.rope import rope_tables
from support import cases, families, hlo
from support import pointwise_cases as pointwise
from support.attention_cases import (
    attention,
    bias,
    documents,
    dropout,
    fused_qkv,
    like_jax,
    mask,
    rising,
    sinks,
    slopes,
    varlen,
)
from support.case import Case, assert_solves, bits, mapped, pose, viewed
from support.cases import F16, F32
from support.mlp_cases import gated_mlp

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
NONE, SUM = frozenset(), frozenset({"all-reduce"})


class Layout(NamedTuple):
    """How a case's arrays lie on a mesh of 4 x 2 devices."""

    case: Case
    operands: tuple[P, ...]
    results: tuple[P, ...]
    backward: frozenset[str] | None = None  # the collectives due, where forward needs none


def split(case, spec, count, backward=NONE, results=None):
    """The first operands and the result are split alike, and the other operands replicated."""
    operands = (spec,) * count + (P(),) * (len(case.inputs) - count)
    return Layout(case, operands, results or (spec,), backward)


GEMM = cases.gemm((4, 6), 16, 24, F16)
KN = cases.transposed_weight(GEMM)
AFFINE = cases.affine_gemm((4, 6), 16, 24, F16, "c bias", alpha=0.5, beta=2)
BATCH = cases.affine_gemm((4, 8), 16, 24, F16, "c bias", batch=True)
ATTENTION = attention(4, 12, (8, 2), 8, F16, causal=True, return_lse=True)
MULTI_QUERY = attention(4, 12, (4, 1), 8, F16)
QKV = fused_qkv(attention(8, 12, (4, 2), 8, F16))
NORM = cases.rms_norm((4, 6, 16), F32)
NORM_ADD = cases.rms_norm((8, 16), F32, add=True)
SILU, FUSED_SILU = cases.silu((8, 12), F32), cases.fused_silu((8, 6), F32)
ROPE, ROPE_AT = cases.rope((4, 8, 2, 8), 8, F32), cases.rope((4, 8, 2, 8), 8, F32, (4, 8))
BOTH, HEADS = P(("x", "y")), P("x", None, "y")
BY_HEAD, TOKENS = P("x", "y"), P(None, "y")


def attention_with(backward=NONE, **options):
    """Split by batch and heads. An option that is an array comes as a pair with its spec."""
    specs = [x[1] for x in options.values() if isinstance(x, tuple)]
    options = {name: x[0] if isinstance(x, tuple) else x for name, x in options.items()}
    case = attention(4, 12, (4, 2), 8, F16, **options)
    return Layout(case, (HEADS, HEADS, HEADS, *specs), (HEADS,), backward)


# Each device can work alone, so these also run in a shard_map.
LOCAL = {
    "gemm-rows": split(GEMM, P("x", "y"), 1, SUM),
    "gemm-tensor": Layout(GEMM, (P("x"), P("y")), (P("x", None, "y"),), SUM),
    "gemm-kn-tensor": Layout(KN, (P("x"), P(None, "y")), (P("x", None, "y"),), SUM),
    "gemm-float32": Layout(
        cases.gemm((4, 6), 16, 24, F16, out_dtype="float32"), (P("x"), P("y")), (HEADS,), SUM
    ),
    "gemm-terms": Layout(AFFINE, (P("x"), P("y"), HEADS, P("y")), (HEADS,), SUM),
    "gemm-batch": Layout(BATCH, (BY_HEAD, P("x"), BY_HEAD, P()), (BY_HEAD,), SUM),
    "attention": split(ATTENTION, HEADS, 3, results=(HEADS, P("x", "y"))),
    "multi-query": Layout(MULTI_QUERY, (HEADS, P("x"), P("x")), (HEADS,), SUM),
    "attention-options": attention_with(
        bias=(bias(4, 4, 12, 12, dtype=F16), BY_HEAD),
        alibi_slopes=(slopes(4, 4), BY_HEAD),
        segment_ids=(documents(4, 12), P("x")),
        softcap=2.0,
    ),
    "attention-shared-bias": attention_with(SUM, bias=(bias(12, 12, dtype=F16), P())),
    "attention-shared-by-the-batch": attention_with(
        SUM,
        bias=(bias(4, 1, 12, dtype=F32), P("y")),
        alibi_slopes=(slopes(4), P("y")),
        sinks=(sinks(4), P("y")),
    ),
    "varlen": Layout(
        varlen([5, 0, 7], None, (4, 2), 8, F16, gap=1, causal=True, sinks=sinks(4)),
        (*[TOKENS] * 3, *[P()] * 4, P("y")),
        (TOKENS,),
        NONE,
    ),
    "nn": Layout(
        like_jax(
            4,
            (12, 9),
            (4, 2),
            8,
            F16,
            mask=mask(4, 1, 12, 9),
            is_causal=True,
            real=([3, 12, 0, 9], [9, 2, 5, 8]),
        ),
        (*[HEADS] * 3, *[P("x")] * 3),
        (HEADS,),
        NONE,
    ),
    "qkv-batch": split(QKV, BOTH, 1),
    "norm": split(NORM, P("x", "y"), 1, SUM),
    "norm-add": split(NORM_ADD, BOTH, 2, SUM, (BOTH, BOTH)),
    "gemma-norm": split(
        cases.rms_norm((8, 16), F32, add=True, gemma_norm=True), BOTH, 2, SUM, (BOTH, BOTH)
    ),
    "layer-norm-add": split(cases.layer_norm((8, 16), F32, add=True), BOTH, 2, SUM, (BOTH, BOTH)),
    "layer-norm": split(cases.layer_norm((4, 6, 16), F32), P("x", "y"), 1, SUM),
    "softmax": split(cases.softmax((8, 12), F32), BOTH, 1),
    "silu": split(SILU, P("x", "y"), 2),
    "fused-silu": split(FUSED_SILU, BOTH, 1),
    "gelu": split(pointwise.gelu((8, 12), F32), P("x", "y"), 2),
    "sigmoid": split(pointwise.sigmoid((8, 12), F32, scale=2), P("x", "y"), 1),
    "mul-outer": Layout(
        pointwise.binary("mul", (8, 1), (6,), F32), (P("x"), P("y")), (BY_HEAD,), SUM
    ),
    "rope": split(ROPE, HEADS, 1),
    "rope-tokens": Layout(ROPE_AT, (P("x", "y"), P(), P(), P("x", "y")), (P("x", "y"),), NONE),
    "rope-qkv": split(cases.rope((8, 4, 4, 8), 8, F32, kv_heads=1), BOTH, 1, results=(BOTH,) * 3),
    "mlp-rows": split(gated_mlp(8, 16, 24, 8, F16, stacked=True), BOTH, 1, SUM),
    "mlp-keep-hidden": split(gated_mlp(8, 16, 24, 8, F16, keep_hidden=True), BOTH, 1, SUM),
    "vmap-norm": split(mapped(NORM, [0, None], 2), P("y", "x"), 1, SUM),
    "vmap-experts": Layout(mapped(GEMM, [0, 0], 2), (P("y", "x"), P("y")), (P("y", "x"),), SUM),
    "vmap-attention": split(mapped(MULTI_QUERY, [0, 0, 0], 2), P("y", "x"), 3),
}
# These need no collective either, but positions in the whole array.
GLOBAL = {
    "dropout": split(pointwise.dropout((3, 8, 22), 0.3, F32), P(None, "x", "y"), 1),
    "dropout-flat": split(pointwise.dropout((104,), 0.3), BOTH, 1),
    "attention-dropout": attention_with(
        dropout_p=0.3, dropout_key=(dropout(0.3)["dropout_key"], P())
    ),
    "attention-lengths": attention_with(cu_seqlens_kv=(rising(5, 13), P()), causal=True),
    "attention-replicated-options": attention_with(
        alibi_slopes=(slopes(4, 4), P()), segment_ids=(documents(4, 12), P())
    ),
    "varlen-slopes": Layout(
        varlen([5, 7], None, (4, 2), 8, F16, alibi_slopes=slopes(2, 4)),
        (*[TOKENS] * 3, *[P()] * 3),
        (TOKENS,),
        NONE,
    ),
}
# These split an axis that a kernel needs whole.
GATHERED = {
    "gemm-k": Layout(GEMM, (P("x", None, "y"), P(None, "y")), (P("x"),)),
    "gemm-batch-k": Layout(
        BATCH, (P(None, None, "x"), P(None, "y", "x"), P(), P()), (P(None, None, "y"),)
    ),
    "gemm-fsdp": Layout(GEMM, (P("x"), P("x")), (P("x"),)),
    "gemm-kn-fsdp": Layout(KN, (P("x"), P("x", "y")), (P("x", None, "y"),)),
    "gemm-row-window": Layout(
        viewed(GEMM, "window", [(8, 6, 24)], lambda a: (a[1:5],)),
        (P("x", "y"), P()),
        (P("x", "y"),),
    ),
    "attention-tokens": split(ATTENTION, P("y", "x"), 3, None, (P("y", "x"), P("y", None, "x"))),
    "attention-too-few-kv-heads": Layout(
        attention(2, 12, (8, 2), 8, F16),
        (P(None, None, "x"), P(), P()),
        (P(None, None, "x"),),
    ),
    "attention-bias-rows": attention_with(None, bias=(bias(12, 12, dtype=F16), P("x", "y"))),
    "varlen-tokens": Layout(
        varlen([5, 4, 7], None, (4, 2), 8, F16, **dropout(0.3)),
        (*[P("x", "y")] * 3, P("x"), P("x"), P()),
        (P("x", "y"),),
    ),
    "mlp-fsdp": Layout(gated_mlp(8, 16, 24, 8, F16), (P("x"),) * 4, (P("x"),)),
    "rope-qkv-heads": split(
        cases.rope((8, 4, 4, 8), 8, F32, kv_heads=1), HEADS, 1, None, (P("x"),) * 3
    ),
    "qkv-heads": split(QKV, HEADS, 1, None),
    "norm-features": Layout(NORM, (P("x", None, "y"), P("y")), (P("x", None, "y"),)),
    "norm-add-crossed": Layout(NORM_ADD, (P("x"), P("y", "x"), P()), (P("x"), P("x"))),
    "fused-silu-features": split(FUSED_SILU, P("x", "y"), 1, None),
    "rope-tokens-from-zero": split(ROPE, P("x", "y"), 1, None),
    "rope-features": Layout(
        ROPE, (P("x", None, None, "y"), P(None, "y"), P()), (P("x", None, None, "y"),)
    ),
}
ALL = {**LOCAL, **GLOBAL, **GATHERED}


def over(layouts):
    return pytest.mark.parametrize("layout", layouts.values(), ids=layouts)


def make_mesh(*types):
    return jax.make_mesh((4, 2), ("x", "y"), axis_types=types)


def place(layout, mesh):
    problem = pose(layout.case)
    return [
        [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(*pair, strict=True)]
        for pair in [(problem.operands, layout.operands), (problem.cotangents, layout.results)]
    ]


def assert_right(case, results, gradients):
    """Devices round their parts of a gradient before they sum them, as in plain JAX."""

    def summed(answer):
        part_rounding = 2 * float(ml_dtypes.finfo(answer.dtype).eps) * abs(answer.value).max()
        return answer._replace(bound=answer.bound + part_rounding)

    problem = pose(case)
    assert_solves(problem._replace(gradients=[*map(summed, problem.gradients)]), results, gradients)


def assert_lie_as(arrays, specs, mesh):
    for array, spec in zip(arrays, specs, strict=True):
        assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)


def solve(case, arguments):
    compiled = jax.jit(functools.partial(case.differentiate)).lower(*arguments).compile()
    results, gradients = compiled(*arguments)
    assert_right(case, results, gradients)
    return compiled, results, gradients


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@over(ALL)
def test_mesh(layout, axis_type):
    case, mesh = layout.case, make_mesh(axis_type, axis_type)
    with jax.set_mesh(mesh):
        arguments = place(layout, mesh)
        compiled, results, gradients = solve(case, arguments)
        if layout.backward is not None:
            assert hlo.collectives(compiled) == layout.backward
            assert not hlo.collectives(jax.jit(case.function).lower(*arguments[0]).compile())
    if layout.backward is not None or axis_type == EXPLICIT:
        assert_lie_as(results, layout.results, mesh)
        assert_lie_as(gradients, [layout.operands[index] for index in case.moving], mesh)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_an_mlp_split_along_its_hidden_layer_only_sums(axis_type):
    operands = (P("x"), P("y"), P("y"), P(None, "y"))
    layout = Layout(gated_mlp(8, 16, 24, 8, F16), operands, (P("x"),))
    with jax.set_mesh(mesh := make_mesh(axis_type, axis_type)):
        arguments = place(layout, mesh)
        compiled, results, gradients = solve(layout.case, arguments)
        forward = jax.jit(layout.case.function).lower(*arguments[0]).compile()
    assert hlo.collectives(compiled) == hlo.collectives(forward) == SUM
    assert forward.as_text().count(" all-reduce(") == 1
    assert_lie_as([*results, *gradients], [*layout.results, *operands], mesh)


def few(*names):
    return over({name: ALL[name] for name in names})


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@few("gemm-tensor", "attention", "norm")
def test_eager_call_with_no_mesh_set_keeps_the_sharding(layout, axis_type):
    mesh = make_mesh(axis_type, axis_type)
    results, gradients = layout.case.differentiate(*place(layout, mesh))
    assert_right(layout.case, results, gradients)
    assert_lie_as(results, layout.results, mesh)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@few("gemm-kn-tensor", "multi-query", "attention-shared-by-the-batch", "norm-features")
def test_plain_jax_on_a_mesh(layout, axis_type):
    mesh = make_mesh(axis_type, axis_type)
    with jax.set_mesh(mesh), families.PLAIN.selected():
        solve(layout.case, place(layout, mesh))


@few("gemm-tensor", "attention", "attention-dropout", "norm-add", "qkv-heads")
def test_mesh_with_an_explicit_and_an_automatic_axis(layout):
    mesh = make_mesh(EXPLICIT, AUTO)
    with jax.set_mesh(mesh):
        solve(layout.case, place(layout, mesh))


def manual(layout, check_vma, axes=("x", "y")):
    def keep(spec):
        entries = [np.atleast_1d(entry).tolist() for entry in spec]
        return P(*(tuple(name for name in entry if name in axes) or None for entry in entries))

    function = jax.shard_map(
        layout.case.function,
        in_specs=tuple(map(keep, layout.operands)),
        out_specs=tuple(map(keep, layout.results)),
        axis_names=set(axes),
        check_vma=check_vma,
    )
    return layout.case.but(function=function)


with_and_without_checks = pytest.mark.parametrize("check_vma", [True, False])


@with_and_without_checks
@over(LOCAL)
def test_shard_map(layout, check_vma):
    """A replicated weight's gradient is summed once: by neither too few psums nor too many."""
    mesh = make_mesh(AUTO, AUTO)
    with jax.set_mesh(mesh):
        compiled, _, _ = solve(manual(layout, check_vma), place(layout, mesh))
        forward = jax.jit(manual(layout, check_vma).function).lower(*place(layout, mesh)[0])
    assert not hlo.collectives(forward.compile())
    assert hlo.collectives(compiled) == layout.backward or not check_vma
    assert hlo.collectives(compiled) <= SUM


@with_and_without_checks
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@few("gemm-tensor", "attention", "norm")
def test_shard_map_over_a_part_of_the_mesh(layout, axis_type, check_vma):
    mesh = make_mesh(axis_type, axis_type)
    with jax.set_mesh(mesh):
        compiled, _, _ = solve(manual(layout, check_vma, axes=("x",)), place(layout, mesh))
    assert axis_type == AUTO or hlo.collectives(compiled) <= SUM


@pytest.mark.parametrize("mode", ["auto", "checked", "unchecked"])
@pytest.mark.parametrize("weight_axis", [None, 0], ids=["shared", "per-stage"])
@pytest.mark.parametrize("case", [GEMM, NORM], ids=["gemm", "norm"])
def test_vmap_with_an_spmd_axis_name(case, weight_axis, mode):
    """This is how MaxText runs the stages of a pipeline."""
    stage = split(case, P("x"), 1)
    inner = case if mode == "auto" else manual(stage, check_vma=mode == "checked")
    stages = mapped(inner, [0, weight_axis], 2, functools.partial(jax.vmap, spmd_axis_name="y"))
    layout = Layout(stages, (P("y", "x"), P() if weight_axis is None else P("y")), (P("y", "x"),))
    mesh = make_mesh(AUTO, AUTO)
    with jax.set_mesh(mesh):
        compiled, _, _ = solve(stages, place(layout, mesh))
    assert hlo.collectives(compiled) == SUM


@pytest.mark.parametrize("mode", ["auto", "explicit", "checked", "unchecked"])
def test_scan_carries_a_result_with_its_operands_type(mode):
    def layers(x, gamma):
        layer = jax.checkpoint(lambda x, _: (NORM.function(x, gamma)[0], None))
        return (jax.lax.scan(layer, x, length=2)[0],)

    layout = split(NORM.but(function=layers), P("x", "y"), 1)
    if mode == "explicit":
        layout = split(layout.case, P("x", None, "y"), 1)
    case = manual(layout, mode == "checked") if mode.endswith("checked") else layout.case
    problem = pose(layout.case)
    alone = jax.jit(layout.case.differentiate)(problem.operands, problem.cotangents)
    mesh = make_mesh(*[EXPLICIT if mode == "explicit" else AUTO] * 2)
    with jax.set_mesh(mesh):
        together = jax.jit(case.differentiate)(*place(layout, mesh))
    for actual, desired in zip(*map(jax.tree.leaves, (together, alone)), strict=True):
        np.testing.assert_allclose(actual, desired, rtol=0, atol=2**-20 * abs(desired).max())


def test_mesh_axis_that_a_reshape_cuts_in_two():
    """Four shards of a flat projection meet two KV heads."""
    case = attention(2, 12, (4, 2), 8, F16)
    mesh = make_mesh(AUTO, AUTO)

    def constrained(*operands):
        by_features = NamedSharding(mesh, P("y", None, "x"))
        flat = [
            jax.lax.with_sharding_constraint(x.reshape(2, 12, -1), by_features) for x in operands
        ]
        return case.function(*(x.reshape(2, 12, -1, 8) for x in flat))

    problem = pose(case)
    assert_solves(problem, *jax.jit(case.but(function=constrained).differentiate)(*problem[:2]))


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("case", [GEMM, NORM, ROPE], ids=["gemm", "norm", "rope"])
def test_vmap_over_the_only_mesh_axis(case, axis_type):
    examples = mapped(case, [0] + [None] * (len(case.inputs) - 1), 8)
    mesh = jax.make_mesh((8,), ("x",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        compiled, _, _ = solve(examples, place(split(examples, P("x"), 1), mesh))
    assert hlo.collectives(compiled) == (NONE if case is ROPE else SUM)


@pytest.mark.parametrize(
    ("case", "in_axes"),
    [
        (attention(2, 6, 2, 8, F16, cu_seqlens_kv=rising(3, 7)), [0, 0, 0, 0]),
        (varlen([2, 3], None, 2, 8, F16, gap=1, **dropout(0.3)), [0, 0, 0, 0, 0, None, None, 0]),
        (varlen([2, 3], None, 2, 8, F16, alibi_slopes=slopes(2, 2)), [0, 0, 0, 0, 0, None]),
        (
            like_jax(2, 6, 2, 8, F16, mask=mask(6, 6), real=([6, 2], [3, 5]), is_causal=True),
            [0, 0, 0, 0, 0, None],
        ),
    ],
    ids=["lengths", "varlen", "slopes", "nn"],
)
def test_vmap_of_attentions_options_over_an_explicit_axis(case, in_axes):
    examples = mapped(case, in_axes, 4)
    layout = Layout(examples, [P() if x is None else P("x") for x in in_axes], (P("x"),))
    mesh = make_mesh(EXPLICIT, EXPLICIT)
    with jax.set_mesh(mesh):
        compiled, _, _ = solve(examples, place(layout, mesh))
    assert not hlo.collectives(compiled)


def test_mesh_with_its_devices_in_another_order():
    devices = np.array(jax.devices())[[5, 2, 7, 0, 3, 6, 1, 4]].reshape(4, 2)
    layout = split(NORM_ADD, P(("y", "x")), 2, SUM, (P(("y", "x")),) * 2)
    compiled, _, _ = solve(NORM_ADD, place(layout, jax.sharding.Mesh(devices, ("x", "y"))))
    assert hlo.collectives(compiled) == SUM


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@over(
    {
        "no-rows": split(cases.rms_norm((0, 4, 16), F32), P("x", "y"), 1),
        "no-terms": split(cases.gemm((4, 2), 8, 0), P("x", "y"), 1),
        "no-keys": split(attention(4, (3, 0), 2, 8), HEADS, 3),
    }
)
def test_empty_array_on_a_mesh(layout, axis_type):
    mesh = make_mesh(axis_type, axis_type)
    with jax.set_mesh(mesh):
        assert_solves(pose(layout.case), *jax.jit(layout.case.differentiate)(*place(layout, mesh)))


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("has_key", [True, False])
@pytest.mark.filterwarnings("ignore:.*dropout_key")
def test_dropout_bytes_do_not_depend_on_the_sharding(has_key, axis_type):
    @jax.jit
    def attend(q, k, v):
        key = jax.random.key(5) if has_key else None
        return flash_attn_func(q, k, v, 0.3, return_attn_probs=True, dropout_key=key)

    layout, mesh = LOCAL["attention"], make_mesh(axis_type, axis_type)
    alone = attend(*pose(layout.case).operands)
    with jax.set_mesh(mesh):
        operands, _ = place(layout, mesh)
        compiled = attend.lower(*operands).compile()
    together = compiled(*operands)
    assert bits(together) == bits(alone)
    assert not hlo.collectives(compiled)
    assert_lie_as(together, layout.results, mesh)


def test_devices_sum_a_shared_bias_gradient_in_float32():
    layout, mesh = LOCAL["attention-shared-bias"], make_mesh(AUTO, AUTO)
    compiled, _, _ = solve(layout.case, place(layout, mesh))
    assert re.findall(r"= (\w+)\S* all-reduce\(", compiled.as_text()) == ["f32"]


@with_and_without_checks
def test_maxtext_call_of_packed_attention(check_vma):
    """Each device flattens its rows, and unused slots repeat the last offset."""
    lengths = [12, 3, 0, 7, 12, 1, 9, 5]
    case = attention(8, 12, (4, 2), 8, F16, real=(lengths, lengths), causal=True)

    def shard(q, k, v, lengths):
        starts = jnp.minimum(12 * jnp.arange(6), 24)
        logical = jnp.cumsum(jnp.pad(lengths, (1, 3)))
        flat = (x.reshape(24, -1, 8) for x in (q, k, v))
        static = (12, 12, 0.0, 8**-0.5, True, (-1, -1))
        out = flash_attn_varlen_raw(*flat, starts, starts, logical, logical, *static)
        return out.reshape(q.shape)

    def attend(q, k, v, offsets, _):
        specs = {"in_specs": (HEADS, HEADS, HEADS, P("x")), "out_specs": HEADS}
        return (jax.shard_map(shard, check_vma=check_vma, **specs)(q, k, v, jnp.diff(offsets)),)

    mesh = make_mesh(AUTO, AUTO)
    with jax.set_mesh(mesh):
        solve(case.but(function=attend), place(split(case, HEADS, 3), mesh))


every_mode = pytest.mark.parametrize("mode", ["auto", "explicit", "checked", "unchecked"])


def mesh_for(mode):
    return make_mesh(*[EXPLICIT if mode == "explicit" else AUTO] * 2)


@every_mode
@pytest.mark.parametrize(
    ("layout", "fsdp_axis", "gathered"),
    [
        (GATHERED["gemm-fsdp"], 0, 16 * 24),
        (Layout(GEMM, (P("x"), P(None, "x")), (P("x"),)), 1, 16 * 24),
        (GATHERED["gemm-kn-fsdp"], 0, 8 * 24),
    ],
    ids=["rows", "columns", "with-tensor"],
)
def test_fsdp_gathers_the_weight_and_not_the_activations(layout, fsdp_axis, gathered, mode):
    def gathering(a, b):
        return layout.case.function(a, jax.lax.all_gather(b, "x", axis=fsdp_axis, tiled=True))

    case, mesh = layout.case, mesh_for(mode)
    if mode.endswith("checked"):
        case = manual(layout._replace(case=case.but(function=gathering)), mode == "checked")
    with jax.set_mesh(mesh):
        compiled, _, _ = solve(case, place(layout, mesh))
    assert hlo.collectives(compiled) <= {"all-gather", "all-reduce", "reduce-scatter"}
    shapes = re.findall(r"= \w+\[(\d+),(\d+)\]\S* all-gather\(", compiled.as_text())
    assert len(shapes) == compiled.as_text().count(" all-gather(")
    assert {int(rows) * int(columns) for rows, columns in shapes} == {gathered}


@every_mode
def test_saving_the_context_spares_a_second_forward_pass_on_a_mesh(mode):
    layout = split(attention(4, 12, (4, 2), 8, F16, causal=True), HEADS, 3)
    inner = manual(layout, mode == "checked") if mode.endswith("checked") else layout.case

    def forward_passes(saved):
        policy = jax.checkpoint_policies.save_only_these_names(saved)
        layer = jax.checkpoint(functools.partial(inner.function), policy=policy)

        def layers(q, k, v):
            """In a loop, since XLA may merge a recomputation that stands beside the original."""
            return jax.lax.scan(lambda q, _: (*layer(q, k, v), None), q, length=2)[:1]

        program = jax.jit(inner.but(function=layers).differentiate).lower(*place(layout, mesh))
        return hlo.kernel_calls(program.compile(), "attention")

    with jax.set_mesh(mesh := mesh_for(mode)):
        assert (forward_passes("context"), forward_passes("other")) == (1, 2)


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_rope_tables_on_a_mesh(mode):
    make = functools.partial(rope_tables, 8, 16)
    alone = make()
    with jax.set_mesh(make_mesh(*[EXPLICIT if mode == "explicit" else AUTO] * 2)):
        make = jax.shard_map(make, in_specs=(), out_specs=P()) if mode == "manual" else make
        np.testing.assert_array_equal(jax.jit(make)(), alone)
