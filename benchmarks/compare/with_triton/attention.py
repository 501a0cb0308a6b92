"""Flash attention over [B, S, H, D], with grouped heads.

Scores are in base 2. Only tiles on the diagonal are masked, in a loop of their own. The backward
pass is two kernels with no atomics: one holds queries, and one holds keys for a group of heads.
"""

from typing import Any

import triton
import triton.language as tl

from compare.passes import LOG2_E, Array, Arrays, require_power_of_two, require_tiles
from compare.with_triton.launch import Grid, Launch, Output, like


def _tuned(*tiles: tuple[int, int, int, int]) -> Any:
    """The rows that a program holds, those that it takes at each step, warps and stages."""
    configs = [
        triton.Config({"HELD": held, "STEP": step}, num_warps=warps, num_stages=stages)
        for held, step, warps, stages in tiles
    ]
    return triton.autotune(configs, key=["length"])


@triton.jit
def _tile(
    token: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """The offsets of one head of some tokens, which are counted through the batch."""
    return ((token + tl.arange(0, ROWS)[:, None]) * HEADS + head) * D + tl.arange(0, D)[None, :]


@triton.jit
def _span(
    first: tl.tensor,
    length: tl.constexpr,
    HELD: tl.constexpr,
    CAUSAL: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The keys of one of the two loops of the queries from `first` on."""
    return first if MASKED else 0, first + HELD if MASKED else first if CAUSAL else length


@_tuned((128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 2))
@triton.jit
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    length: tl.constexpr,
    HQ: tl.constexpr,
    HK: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first = length - HELD * (tl.program_id(0) + 1)  # the longest rows start first
    head, start = tl.program_id(1), tl.program_id(2) * length
    own, rows = _tile(start + first, head, HQ, HELD, D), first + tl.arange(0, HELD)
    queries = tl.load(q + own)
    top, total = tl.full((HELD,), -float("inf"), tl.float32), tl.zeros((HELD,), tl.float32)
    sums = tl.zeros((HELD, D), tl.float32)
    for masked in tl.static_range(1 + CAUSAL):
        begin, end = _span(first, length, HELD, CAUSAL, masked)
        for key in range(begin, end, STEP):
            at = _tile(start + key, head // (HQ // HK), HK, STEP, D)
            scores = tl.dot(queries, tl.load(k + at).T)
            if masked:
                seen = rows[:, None] >= key + tl.arange(0, STEP)[None, :]
                scores = tl.where(seen, scores, -float("inf"))
            raised = tl.maximum(top, tl.max(scores, 1) * SCALE)
            weights, fade = tl.exp2(scores * SCALE - raised[:, None]), tl.exp2(top - raised)
            total, top = total * fade + tl.sum(weights, 1), raised
            sums = tl.dot(weights.to(queries.dtype), tl.load(v + at), sums * fade[:, None])
    tl.store(out + own, sums * (1 / total)[:, None])
    tl.store(lse + start * HQ + head * length + rows, top + tl.log2(total))


@_tuned((128, 64, 8, 3), (128, 32, 4, 4), (64, 64, 4, 2))
@triton.jit
def _query_gradient(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    dout: tl.tensor,
    dq: tl.tensor,
    deltas: tl.tensor,
    length: tl.constexpr,
    HQ: tl.constexpr,
    HK: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first = length - HELD * (tl.program_id(0) + 1)
    head, start = tl.program_id(1), tl.program_id(2) * length
    own, rows = _tile(start + first, head, HQ, HELD, D), first + tl.arange(0, HELD)
    queries, pulls = tl.load(q + own), tl.load(dout + own)
    delta = tl.sum(pulls.to(tl.float32) * tl.load(out + own), 1)
    tl.store(deltas + start * HQ + head * length + rows, delta)
    top = tl.load(lse + start * HQ + head * length + rows)
    sums = tl.zeros((HELD, D), tl.float32)
    for masked in tl.static_range(1 + CAUSAL):
        begin, end = _span(first, length, HELD, CAUSAL, masked)
        for key in range(begin, end, STEP):
            at = _tile(start + key, head // (HQ // HK), HK, STEP, D)
            keys = tl.load(k + at)
            weights = tl.exp2(tl.dot(queries, keys.T) * SCALE - top[:, None])
            if masked:
                weights = tl.where(rows[:, None] >= key + tl.arange(0, STEP)[None, :], weights, 0.0)
            dscores = weights * (tl.dot(pulls, tl.load(v + at).T) - delta[:, None])
            sums = tl.dot(dscores.to(keys.dtype), keys, sums)
    tl.store(dq + own, sums * D**-0.5)


@_tuned((128, 64, 8, 3), (128, 32, 8, 4), (64, 64, 4, 2))
@triton.jit
def _key_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    lse: tl.tensor,
    deltas: tl.tensor,
    dout: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    length: tl.constexpr,
    HQ: tl.constexpr,
    HK: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first, group, start = HELD * tl.program_id(0), tl.program_id(1), tl.program_id(2) * length
    own, rows = _tile(start + first, group, HK, HELD, D), first + tl.arange(0, HELD)
    keys, values = tl.load(k + own), tl.load(v + own)
    dkeys, dvalues = tl.zeros((HELD, D), tl.float32), tl.zeros((HELD, D), tl.float32)
    for masked in tl.static_range(1 + CAUSAL):
        begin = first if masked else first + HELD if CAUSAL else 0
        end = first + HELD if masked else length
        # One loop over queries and heads, so that the pipeline does not drain between heads.
        for step in range(begin // STEP * (HQ // HK), end // STEP * (HQ // HK)):
            query, head = step // (HQ // HK) * STEP, group * (HQ // HK) + step % (HQ // HK)
            at, columns = _tile(start + query, head, HQ, STEP, D), query + tl.arange(0, STEP)
            queries, pulls = tl.load(q + at), tl.load(dout + at)
            line = (start * HQ + head * length + columns)[None, :]
            weights = tl.exp2(tl.dot(keys, queries.T) * SCALE - tl.load(lse + line))
            if masked:
                weights = tl.where(columns[None, :] >= rows[:, None], weights, 0.0)
            dvalues = tl.dot(weights.to(keys.dtype), pulls, dvalues)
            dscores = weights * (tl.dot(values, pulls.T) - tl.load(deltas + line))
            dkeys = tl.dot(dscores.to(keys.dtype), queries, dkeys)
    tl.store(dk + own, dkeys * D**-0.5)
    tl.store(dv + own, dvalues)


def _constants(q: Array, k: Array, causal: bool) -> dict[str, Any]:
    _, length, heads, size = q.shape
    require_tiles(length=(length, 128), heads=(heads, k.shape[2]))
    require_power_of_two("the head size", size)
    scale = LOG2_E * size**-0.5
    return {
        "length": length,
        "HQ": heads,
        "HK": k.shape[2],
        "D": size,
        "SCALE": scale,
        "CAUSAL": int(causal),
    }


def _grid_of(held: Array) -> Grid:
    batch, length, heads, _ = held.shape
    return lambda constants: (length // constants["HELD"], heads, batch)


def forward(launch: Launch, q: Array, k: Array, v: Array, *, causal: bool) -> tuple[Array, Arrays]:
    batch, length, heads, _ = q.shape
    outputs = [like(q), Output((batch, heads, length))]
    out, lse = launch(_attend, _grid_of(q), (q, k, v), outputs, **_constants(q, k, causal))
    return out, (q, k, v, out, lse)


def backward(launch: Launch, saved: Arrays, dout: Array, *, causal: bool) -> Arrays:
    q, k, v, _, lse = saved
    constants = _constants(q, k, causal)
    dq, deltas = launch(
        _query_gradient, _grid_of(q), (*saved, dout), [like(q), like(lse)], **constants
    )
    inputs = (q, k, v, lse, deltas, dout)
    return dq, *launch(_key_gradients, _grid_of(k), inputs, [like(k)] * 2, **constants)


if __name__ == "__main__":
    from compare.cli import run_alone

    run_alone("triton", "attention")
