"""Seeded dropout with jax-aiter's mask, in which one Philox counter decides eight elements."""

import math

import triton
import triton.language as tl

from compare.passes import Array, Arrays
from compare.with_triton.launch import Launch, like


@triton.autotune(
    [triton.Config({"BLOCK": block}, num_warps=4) for block in (1024, 2048, 4096)], key=["count"]
)
@triton.jit
def _drop(
    x: tl.tensor,
    key: tl.tensor,
    out: tl.tensor,
    count: tl.constexpr,
    LIMIT: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < count).to(tl.float32)
    counters = (tl.program_id(0) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)).to(tl.uint32)
    zeros, low, high = tl.zeros_like(counters), tl.load(key), tl.load(key + 1)
    a, b, c, d = tl.philox_impl(
        counters, zeros, zeros, zeros, low.to(tl.uint32), high.to(tl.uint32), 7
    )
    words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    fields = tl.interleave(words & 0xFFFF, words >> 16)
    tl.store(out + at, tl.where(fields < LIMIT, values * SCALE, 0.0), at < count)


def forward(launch: Launch, x: Array, key: Array, *, rate: float) -> tuple[Array, Arrays]:
    """`key` is two 32-bit words."""
    count, keep = math.prod(x.shape), 1 - rate
    (out,) = launch(
        _drop,
        lambda c: (triton.cdiv(count, c["BLOCK"]),),
        (x, key),
        [like(x)],
        count=count,
        LIMIT=round(keep * 2**16),
        SCALE=1 / keep,
    )
    return out, (key,)


def backward(launch: Launch, saved: Arrays, dout: Array, *, rate: float) -> Arrays:
    return forward(launch, dout, *saved, rate=rate)[0], None


if __name__ == "__main__":
    from compare.cli import run_alone

    run_alone("triton", "dropout")
