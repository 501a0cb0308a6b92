"""How a weight that devices share crosses between them, as in FSDP.

Each device casts its own rows, to the fewest bytes from which both products' operands follow.

    FP8      One copy. Its scales cover squares, so the column cast is the row cast transposed.
    MXFP4    A packed copy for each direction. Where a product reads folded data, it folds its own.

They travel between `ranks` inside `shard_map`, or else along the axes of an explicit mesh.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_aiter._binding import Launch, View, sharding
from jax_aiter._binding.checks import FP8_TYPES
from jax_aiter._quantized import casts, factors
from jax_aiter._quantized.casts import DIRECTIONS, Direction, Form
from jax_aiter._quantized.factors import Matrix, State
from jax_aiter._quantized.mxfp4 import BLOCK, RUN
from jax_aiter._ranks import Ranks


def gathered_axes(a: View, b: View) -> set[str]:
    """The explicit mesh axes along which b must travel. Automatic ones show only after tracing."""
    along_n, along_k = sharding.explicit_axes(b)
    return along_k | along_n & set().union(*sharding.explicit_axes(a)[:-1])


def has_whole_blocks(form: Form, shard: View) -> bool:
    """Whether the casts of such shards join to the cast of the whole weight."""
    rows, columns = shard.shape
    return rows % RUN == 0 and columns % BLOCK == 0 if form is Form.FP8 else rows % BLOCK == 0


def prepare(
    launch: Launch, matrix: Matrix, a: View, shard: View, key: View | None, ranks: Ranks | None
) -> tuple[State, State]:
    """The whole weight's state by rows, and what `whole_columns` needs for that by columns."""
    how = matrix.how
    if how.form is Form.FP8:
        rows = _whole(ranks, factors.prepare(launch, matrix, shard, None, ["row"])["row"], "row")
        # Here, or each of the two products would gather it.
        axes = gathered_axes(a, shard)
        rows = {name: sharding.gathered_along(x, axes) for name, x in rows.items()}
        return rows, {name: x.T for name, x in rows.items()}

    first_row = 0 if ranks is None else ranks.behind(0) * shard.shape[0]
    if ranks is not None and key is None and how.is_stochastic(DIRECTIONS):
        key = View(lax.psum(casts.seed(shard).base, ranks.axis_name))  # a seed is a sum
    packing = matrix._replace(how=how._replace(form=Form.PACKED))
    states = factors.prepare(launch, packing, shard, key, DIRECTIONS, first_row)
    prefix = "packed_" * (how.form is Form.FOLDED)
    rows, columns = ({prefix + name: x for name, x in states[d].items()} for d in DIRECTIONS)
    return _whole(ranks, rows, "row"), columns


def whole_columns(ranks: Ranks | None, form: Form, columns: State) -> State:
    """MXFP4's columns travel only now, so that a device keeps just its own until they are due."""
    return columns if form is Form.FP8 else _whole(ranks, columns, "column")


def gather(ranks: Ranks, x: View, axis: int = 0) -> View:
    if x.is_transposed:
        return gather(ranks, x.T, 1 - axis).T
    own = x.to_array()
    if own.size == 0:
        return View(jnp.concatenate([own] * ranks.count, axis))
    # As bytes, since XLA widens FP8 for a transport that lacks that type.
    sent = own.view(np.uint8) if own.dtype in FP8_TYPES else own
    return View(lax.all_gather(sent, ranks.axis_name, axis=axis, tiled=True).view(own.dtype))


def scatter(ranks: Ranks, term: View, axis: int = 0) -> View:
    """The transpose of `gather`."""
    if term.is_transposed:
        return scatter(ranks, term.T, 1 - axis).T
    own = term.to_array()
    if own.size == 0:
        return View(jnp.split(own, ranks.count, axis)[0])
    return View(lax.psum_scatter(own, ranks.axis_name, scatter_dimension=axis, tiled=True))


def _whole(ranks: Ranks | None, state: State, direction: Direction) -> State:
    if ranks is None:
        return state
    # Where the data has the weight's rows. Scales are transposed.
    axis = DIRECTIONS.index(direction)
    return {
        name: gather(ranks, x, axis if name.endswith("data") else 1 - axis)
        for name, x in state.items()
    }
