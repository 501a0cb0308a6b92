"""a @ b.T. Either operand may lie transposed, so the gradients take no copy."""

import triton
import triton.language as tl

from compare.passes import Array, Arrays, require_tiles
from compare.with_triton.launch import Launch, Output

# M, N, K, warps and stages. The last fits a chip with 64 KB of shared memory.
_TILES = [(128, 256, 64, 8, 4), (128, 256, 64, 8, 3), (256, 128, 64, 8, 4), (128, 128, 64, 4, 2)]
_SIZES = ["m", "n", "k", "a_row", "a_step", "b_row", "b_step"]


@triton.autotune(
    [
        triton.Config({"TILE_M": m, "TILE_N": n, "TILE_K": k}, num_warps=warps, num_stages=stages)
        for m, n, k, warps, stages in _TILES
    ],
    key=_SIZES,
)
@triton.jit
def _product(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.constexpr,
    n: tl.constexpr,
    k: tl.constexpr,
    a_row: tl.constexpr,
    a_step: tl.constexpr,
    b_row: tl.constexpr,
    b_step: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    # Programs go down bands of 8 tiles, so that those in flight share operands in L2.
    across = n // TILE_N
    row, column = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, m // TILE_M, across, 8
    )
    rows = (row * TILE_M + tl.arange(0, TILE_M))[:, None]
    columns = (column * TILE_N + tl.arange(0, TILE_N))[None, :]
    left = a + rows * a_row + tl.arange(0, TILE_K)[None, :] * a_step
    right = b + columns * b_row + tl.arange(0, TILE_K)[:, None] * b_step
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for _ in range(k // TILE_K):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left += TILE_K * a_step
        right += TILE_K * b_step
    tl.store(out + rows * n + columns, sums)


def _multiply(launch: Launch, a: Array, b: Array, *, turn_a: bool, turn_b: bool) -> Array:
    def axes(x: Array, turned: bool) -> tuple[int, int, tuple[int, int]]:
        rows, columns = x.shape
        return (columns, rows, (1, columns)) if turned else (rows, columns, (columns, 1))

    (m, k, a_strides), (n, _, b_strides) = axes(a, turn_a), axes(b, turn_b)
    require_tiles(M=(m, 256), N=(n, 256), K=(k, 64))
    sizes = dict(zip(_SIZES, (m, n, k, *a_strides, *b_strides), strict=True))
    (out,) = launch(
        _product,
        lambda c: (m * n // (c["TILE_M"] * c["TILE_N"]),),
        (a, b),
        [Output((m, n), a)],
        **sizes,
    )
    return out


def forward(launch: Launch, a: Array, b: Array) -> tuple[Array, Arrays]:
    return _multiply(launch, a, b, turn_a=False, turn_b=False), (a, b)


def backward(launch: Launch, saved: Arrays, dout: Array, only: tuple[int, ...] = (0, 1)) -> Arrays:
    a, b = saved
    return (
        _multiply(launch, dout, b, turn_a=False, turn_b=True) if 0 in only else None,
        _multiply(launch, dout, a, turn_a=True, turn_b=True) if 1 in only else None,
    )


if __name__ == "__main__":
    from compare.cli import run_alone

    run_alone("triton", "matmul")
