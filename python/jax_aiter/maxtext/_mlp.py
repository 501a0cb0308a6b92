"""MaxText's `MlpBlock.__call__` as one `gated_mlp`.

`block` is the `MlpBlock`, and `call` has the method's arguments by name. Its weights are [E, H],
[E, H] and [H, E], or with `fused_mlp`, [E, 2, H] and [H, E].
"""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from jax_aiter._binding.sharding import shard_as
from jax_aiter._dot_general import merged_axes
from jax_aiter.mlp import gated_mlp
from jax_aiter.views import view


def layers(block: Any) -> list[Any]:
    """The dense layers of a block that `fits`, the down projection last."""
    return [getattr(block, name) for name in (*_projections(block), "wo")]


def fits(block: Any, call: Mapping[str, Any]) -> bool:
    """Whether `gated_mlp` does all that the block does between its products.

    `activations_in_float32` is no obstacle, as the kernel always gates in float32.
    """
    dense_general = importlib.import_module("maxtext.layers.linears").DenseGeneral
    return (
        tuple(block.activations) == ("silu", "linear")
        and block.activations_limit is None
        and (block.dropout.rate == 0 or call["deterministic"])
        and call["inputs"].ndim == len(block.intermediate_logical)
        and all(type(x) is dense_general and x.bias is None for x in layers(block))
        and _weights_split_like_hidden(block)
    )


def apply(block: Any, call: Mapping[str, Any], weights: Sequence[jax.Array]) -> jax.Array:
    """`weights` are those of `layers`, as their own products would get them."""
    x = call["inputs"]
    if block.mlp_layer_norm is not None:
        x = block.mlp_layer_norm(x)
    # MaxText constrains the hidden array, which here takes its tokens' placement from x.
    x = block._maybe_shard_with_logical(
        x.astype(block.dtype), (*block.intermediate_logical[:-1], None)
    )
    if block.config.fused_mlp:
        w_gate, w_up = view(merged_axes(weights[0], [(0,), (1, 2)])).T, None
    else:
        w_gate, w_up = view(weights[0]).T, view(weights[1]).T
    names = [f"mlp{name}" for name in _projections(block)]
    out = gated_mlp(x, w_gate, w_up, view(weights[-1]).T, checkpoint_names=names)
    if block.config.shard_mode.value == "explicit" and call["out_sharding"] is not None:
        sharding = importlib.import_module("maxtext.utils.sharding")
        out = shard_as(out, sharding.truncate_out_sharding(call["out_sharding"], out.ndim))
    named: jax.Array = checkpoint_name(out, "mlpwo")
    return named


def _projections(block: Any) -> tuple[str, ...]:
    return ("wi",) if block.config.fused_mlp else ("wi_0", "wi_1")


def _weights_split_like_hidden(block: Any) -> bool:
    """Whether `gated_mlp` will split H as MaxText's constraint on the hidden array does.

    It splits H as the weights do, except over the tokens' mesh axes, and never in a stack.
    """
    *tokens, hidden = _mesh_axes(block, block.intermediate_logical)
    if block.config.fused_mlp:
        return not hidden
    return _mesh_axes(block, block.wi_0.kernel_axes)[-1].difference(*tokens) == hidden


def _mesh_axes(block: Any, logical_axes: Sequence[str]) -> list[set[str]]:
    """For each logical axis, the mesh axes longer than 1 that split it."""
    sharding = importlib.import_module("maxtext.utils.sharding")
    spec = sharding.logical_to_mesh_axes(logical_axes, block.mesh)
    return [set(sharding.mesh_axes_for_dim(entry)) for entry in spec]
