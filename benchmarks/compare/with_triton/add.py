"""x + y, for arrays of one shape."""

import math

import triton
import triton.language as tl

from compare.passes import Array, Arrays
from compare.with_triton.launch import Launch, like


@triton.autotune(
    [triton.Config({"BLOCK": block}, num_warps=4) for block in (1024, 2048, 4096)], key=["count"]
)
@triton.jit
def _add(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, count: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, tl.load(x + at, inside) + tl.load(y + at, inside), inside)


def forward(launch: Launch, x: Array, y: Array) -> tuple[Array, Arrays]:
    count = math.prod(x.shape)
    (out,) = launch(
        _add, lambda c: (triton.cdiv(count, c["BLOCK"]),), (x, y), [like(x)], count=count
    )
    return out, ()


def backward(_launch: Launch, _saved: Arrays, dout: Array) -> Arrays:
    return dout, dout


if __name__ == "__main__":
    from compare.cli import run_alone

    run_alone("triton", "add")
