"""Ring attention against the float64 attention of the whole sequence."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_aiter._ranks import Ranks
from jax_aiter.mha import balanced_order, ring_attention
from jax_aiter.target import Target, record, use
from support import families, hlo
from support.attention_cases import attention, documents, fused_qkv, scattered
from support.case import BF16, F16, assert_solves, bits, mapped, pose

pytestmark = pytest.mark.usefixtures("quick_compiles")

BLOCKS = P("data", "ring")


def make_mesh(ranks, axis_type=AxisType.Auto):
    devices = jax.devices()[: 2 * ranks]
    return jax.make_mesh((2, ranks), ("data", "ring"), (axis_type,) * 2, devices=devices)


def on_a_ring(*, check_vma=True, manual=("data", "ring"), **options):
    """A function of whole arrays in their own order: q, k, v and any ids."""

    def shard(q, k, v, *ids):
        ids = ids[0] if len(ids) == 1 else ids or None
        return ring_attention(q, k, v, "ring", segment_ids=ids, **options)

    spec = BLOCKS if "data" in manual else P(None, "ring")

    def function(*operands):
        run = jax.shard_map(
            shard, in_specs=spec, out_specs=spec, axis_names=set(manual), check_vma=check_vma
        )
        if not options.get("balanced"):
            return (run(*operands),)
        order = balanced_order(operands[0].shape[1], jax.sharding.get_abstract_mesh().shape["ring"])
        return (run(*(x[:, order] for x in operands))[:, np.argsort(order)],)

    return function


def solve(case, mesh, spec=BLOCKS):
    problem = pose(case)
    with jax.set_mesh(mesh):
        arguments = jax.device_put(problem[:2], NamedSharding(mesh, spec))
        compiled = jax.jit(functools.partial(case.differentiate)).lower(*arguments).compile()
        assert_solves(problem, *compiled(*arguments))
    return compiled


def ring_case(lengths=48, dtype=F16, *, causal=False, softmax_scale=None, ids=None, **options):
    scores = {"causal": causal, "softmax_scale": softmax_scale}
    case = attention(2, lengths, (4, 2), (16, 8), dtype, **scores, **(ids or {}))
    return case.but(function=on_a_ring(**scores, **options))


DOCUMENTS = {"segment_ids": documents(2, 48, 3)}
CASES = {
    "full": ring_case(softmax_scale=0.4),
    "causal": ring_case(causal=True),
    "documents": ring_case(causal=True, ids=DOCUMENTS),
    # Some queries meet no key on any rank.
    "cross": ring_case(
        (24, 40),
        ids={"segment_ids": scattered(2, 24, range(4)), "key_ids": scattered(2, 40, range(3))},
    ),
    "unchecked": ring_case(causal=True, ids=DOCUMENTS, check_vma=False),
}
BALANCED = {
    "balanced": ring_case(causal=True, balanced=True, deterministic=False),
    "balanced-documents": ring_case(causal=True, balanced=True, ids=DOCUMENTS),
    "balanced-tiles": ring_case(4 * 2 * 67, BF16, causal=True, balanced=True),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_keys_and_values_only_pass_from_rank_to_rank(case):
    assert hlo.collectives(solve(case, make_mesh(4))) == {"collective-permute"}


@pytest.mark.parametrize("case", BALANCED.values(), ids=BALANCED)
def test_balanced_order(case):
    solve(case, make_mesh(4))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_short_rings(ranks):
    solve(BALANCED["balanced-documents"], make_mesh(ranks))


@pytest.mark.parametrize("name", ["cross", "balanced-documents"])
def test_plain_jax(name):
    with families.PLAIN.selected():
        solve((CASES | BALANCED)[name], make_mesh(4))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_shard_map_over_the_ring_alone(axis_type):
    case = ring_case(causal=True, ids=DOCUMENTS, manual=("ring",))
    compiled = solve(case, make_mesh(4, axis_type))
    assert axis_type == AxisType.Auto or hlo.collectives(compiled) == {"collective-permute"}


@pytest.mark.parametrize("balanced", [False, True], ids=["in-order", "balanced"])
def test_every_familys_kernels_meet_the_rings_calls(main_family, balanced, monkeypatch):
    """A vmap's examples stand in for three ranks, so that one GPU is enough."""
    monkeypatch.setattr(Ranks, "along", lambda _, axis_name: Ranks(axis_name, 3))
    monkeypatch.setattr(Ranks, "vary", lambda _, array: array)
    length = 3 * 2 * 70  # a chunk ends inside a tile
    order = balanced_order(length, 3) if balanced else np.arange(length)
    options = {"causal": True, "balanced": balanced, "deterministic": balanced}

    def rank(q, k, v, ids=None):
        return (ring_attention(q, k, v, "ring", segment_ids=ids, **options),)

    def split(x):
        return x[:, order].reshape(3, 1, -1, *x.shape[2:])

    def joined(blocks):
        return np.reshape(blocks, (1, length, *blocks.shape[3:]))[:, np.argsort(order)]

    ids = {"segment_ids": documents(1, length, 3)} if balanced else {}
    case = attention(1, length, (2, 1), 64, BF16, causal=True, **ids).but(function=rank)
    problem = pose(case)
    run = jax.jit(jax.vmap(case.differentiate, axis_name="ring"))
    assert_solves(problem, *jax.tree.map(joined, run(*jax.tree.map(split, problem[:2]))))


def test_vmap():
    solve(mapped(CASES["causal"], [0, 0, 0], 2), make_mesh(4), P(None, *BLOCKS))


def test_views_of_a_fused_projection():
    inner = attention(2, 48, (4, 2), 8, F16, causal=True)
    case = fused_qkv(inner.but(function=lambda *x: (ring_attention(*x, "ring", causal=True),)))
    function = jax.shard_map(case.function, in_specs=BLOCKS, out_specs=BLOCKS)
    solve(case.but(function=function), make_mesh(4))


def test_every_rank_has_the_same_causal_work_at_every_step():
    blocks = balanced_order(48, 4).reshape(4, 12)
    assert sorted(blocks.ravel()) == list(range(48))
    pairs = (blocks[:, None, :, None] >= blocks[None, :, None, :]).sum(axis=(2, 3))
    np.testing.assert_array_equal(pairs, 72 + 6 * np.eye(4))


def both_passes(function, ranks, length):
    """Traced on a mesh that needs no devices."""
    mesh = jax.sharding.AbstractMesh((1, ranks), ("data", "ring"), (AxisType.Auto,) * 2)
    q = jax.ShapeDtypeStruct((1, ranks * length, 2, 64), BF16, sharding=NamedSharding(mesh, BLOCKS))
    with jax.sharding.use_abstract_mesh(mesh):
        gradient = jax.grad(lambda *x: function(*x)[0].astype(np.float32).sum(), (0, 1, 2))
        return jax.jit(gradient).trace(q, q, q)


def test_memory_does_not_grow_with_the_ring():
    def scratch(ranks):
        mesh = jax.make_mesh((1, ranks), ("data", "ring"), (AxisType.Auto,) * 2)
        case = attention(1, 512 * ranks, 2, 64).but(function=on_a_ring(causal=True))
        with jax.set_mesh(mesh):
            step = jax.jit(case.differentiate, in_shardings=NamedSharding(mesh, BLOCKS))
            return step.lower(*case.abstract_arguments()).compile().memory_analysis()

    assert scratch(8).temp_size_in_bytes <= 1.05 * scratch(4).temp_size_in_bytes


@pytest.mark.parametrize(("saved", "passes"), [("context", 1), ("other", 2)])
def test_saving_the_context_spares_a_second_trip(saved, passes):
    policy = jax.checkpoint_policies.save_only_these_names(saved)
    layer = jax.checkpoint(on_a_ring(causal=True), policy=policy)

    def layers(q, k, v):
        return jax.lax.scan(lambda q, _: (*layer(q, k, v), None), q, length=2)[:1]

    mesh = make_mesh(2)
    case = attention(2, 16, 2, 8).but(function=layers)
    with jax.set_mesh(mesh):
        compiled = jax.jit(case.differentiate).lower(*case.abstract_arguments()).compile()
    assert hlo.kernel_calls(compiled, "attention") == 2 * passes  # one visit from each rank


def test_a_ring_of_64_lowers_to_hoppers_kernels():
    with use(Target("cuda", 90)), record() as kernels:
        traced = both_passes(on_a_ring(causal=True), 64, 2048)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert {choice.family for choice in kernels} == {"hopper"}
    assert len(re.findall("stablehlo.collective_permute", text)) < 20  # a loop, whatever its length


def test_gradients_repeat_bit_for_bit():
    case = CASES["documents"]
    with jax.set_mesh(make_mesh(4)):
        run = jax.jit(case.differentiate)
        assert bits(run(*pose(case)[:2])) == bits(run(*pose(case)[:2]))


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ((8, 16), {"causal": True}, ValueError, "as many queries as keys on a rank, not 2 and 4"),
        ((12, 12), {"causal": True, "balanced": True}, ValueError, "even length on each rank"),
        ((8, 8), {"axis_name": "rung"}, ValueError, "inside a shard_map over 'rung'"),
        ((8, 8), {"axis_name": ("data", "ring")}, TypeError, "one mesh axis"),
        ((8, 8), {"segment_ids": np.int32([[0]])}, ValueError, r"must have \[1, 2\]"),
    ],
)
def test_bad_input(lengths, options, error, message):
    q, k = (jax.ShapeDtypeStruct((2, length, 1, 8), BF16) for length in lengths)
    shard = functools.partial(ring_attention, **{"axis_name": "ring", **options})
    with jax.set_mesh(make_mesh(4)), pytest.raises(error, match=message):
        jax.eval_shape(jax.shard_map(shard, in_specs=BLOCKS, out_specs=BLOCKS), q, k, k)


def test_an_order_needs_two_chunks_a_rank():
    with pytest.raises(ValueError, match="length 12 must be a multiple of 2 x 4 ranks"):
        balanced_order(12, 4)
