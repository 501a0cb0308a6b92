"""LayerNorm over the rows of a matrix.

In the backward pass a program walks down the rows, and keeps its share of the weights' gradients in
registers. A second kernel adds the shares.
"""

import triton
import triton.language as tl

from compare.passes import Array, Arrays, partial_sums, require_tiles
from compare.with_triton.launch import Launch, Output, like
from compare.with_triton.rows import grid_of, locate, tuned

_SUMMED_COLUMNS = 32


@tuned
@triton.jit
def _normalize(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    width: int,
    out: tl.tensor,
    means: tl.tensor,
    inverses: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, at = locate(tl.program_id(0), ROWS, WIDTH)
    columns = tl.arange(0, WIDTH)[None, :]
    values = tl.load(x + at).to(tl.float32)
    mean = tl.sum(values, 1, keep_dims=True) / WIDTH
    values -= mean
    inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + 1e-5)
    tl.store(out + at, values * inverse * tl.load(gamma + columns) + tl.load(beta + columns))
    tl.store(means + rows, mean)
    tl.store(inverses + rows, inverse)


@tuned
@triton.jit
def _gradients(
    x: tl.tensor,
    gamma: tl.tensor,
    means: tl.tensor,
    inverses: tl.tensor,
    dout: tl.tensor,
    width: int,
    dx: tl.tensor,
    shares: tl.tensor,
    height: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    weights = tl.load(gamma + columns[None, :])
    dgamma, dbeta = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for tile in tl.range(tl.program_id(0), height // ROWS, tl.num_programs(0), num_stages=3):
        rows, at = locate(tile, ROWS, WIDTH)
        inverse = tl.load(inverses + rows)
        unit = (tl.load(x + at).to(tl.float32) - tl.load(means + rows)) * inverse
        pulls = tl.load(dout + at).to(tl.float32)
        dgamma += pulls * unit
        dbeta += pulls
        dunit = pulls * weights
        along = tl.sum(dunit * unit, 1, keep_dims=True) / WIDTH
        shift = tl.sum(dunit, 1, keep_dims=True) / WIDTH
        tl.store(dx + at, inverse * (dunit - shift - unit * along))
    own = shares + tl.program_id(0) * 2 * WIDTH + columns
    tl.store(own, tl.sum(dgamma, 0))
    tl.store(own + WIDTH, tl.sum(dbeta, 0))


@triton.jit
def _add_shares(
    shares: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        at = (2 * rows + tl.program_id(1)) * width + columns[None, :]
        sums += tl.load(shares + at, rows < count, 0.0)
    if tl.program_id(1) == 0:
        tl.store(dgamma + columns, tl.sum(sums, 0))
    else:
        tl.store(dbeta + columns, tl.sum(sums, 0))


def forward(launch: Launch, x: Array, gamma: Array, beta: Array) -> tuple[Array, Arrays]:
    rows, width = x.shape
    outputs = [like(x), Output((rows,)), Output((rows,))]
    out, *moments = launch(_normalize, grid_of(x), (x, gamma, beta, width), outputs, WIDTH=width)
    return out, (x, gamma, *moments)


def backward(launch: Launch, saved: Arrays, dout: Array) -> Arrays:
    rows, width = dout.shape
    require_tiles(rows=(rows, 64), width=(width, _SUMMED_COLUMNS))
    count, weights = partial_sums(rows), like(saved[1])
    inputs, outputs = (*saved, dout, width), [like(dout), Output((count, 2, width))]
    dx, shares = launch(_gradients, lambda _: (count,), inputs, outputs, height=rows, WIDTH=width)
    grid = width // _SUMMED_COLUMNS, 2
    return dx, *launch(
        _add_shares,
        lambda _: grid,
        (shares,),
        [weights] * 2,
        count=count,
        width=width,
        COLUMNS=_SUMMED_COLUMNS,
        ROWS=128,
    )


if __name__ == "__main__":
    from compare.cli import run_alone

    run_alone("triton", "layer_norm")
