"""What the row operators share: a program holds some whole rows in registers."""

from typing import Any

import triton
import triton.language as tl

from compare.passes import Array, require_power_of_two, require_tiles
from compare.with_triton.launch import Grid

_MOST_ROWS = 4


def _fitting(configs: list[Any], arguments: dict[str, Any], **constants: Any) -> list[Any]:
    """Those that give a thread 8 to 64 elements, or for narrow rows the smallest."""
    width = (arguments | constants)["width"]
    fits = [c for c in configs if 8 <= c.kwargs["ROWS"] * width // (32 * c.num_warps) <= 64]
    return fits or configs[:1]


def tuned(kernel: Any) -> Any:
    """The kernel also takes its width as a scalar, since jax-triton prunes without constants."""
    shapes = [(1, 2), (1, 4), (1, 8), (1, 16), (_MOST_ROWS, 4), (_MOST_ROWS, 16)]
    configs = [triton.Config({"ROWS": rows}, num_warps=warps) for rows, warps in shapes]
    return triton.autotune(configs, ["width"], {"early_config_prune": _fitting})(kernel)


def grid_of(x: Array) -> Grid:
    require_tiles(rows=(x.shape[0], _MOST_ROWS))
    require_power_of_two("the width", x.shape[1])
    return lambda constants: (x.shape[0] // constants["ROWS"],)


@triton.jit
def locate(tile: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tile's row numbers as a column, and the offsets of its elements."""
    rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, rows * WIDTH + tl.arange(0, WIDTH)[None, :]
