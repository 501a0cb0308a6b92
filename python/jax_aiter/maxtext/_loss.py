"""MaxText's `vocab_tiling_nnx_loss` as one `linear_cross_entropy`.

`call` has that function's arguments by name. The operands are those of the head's product, so the
final norm and every step on the weight are still MaxText's.
"""

import importlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_aiter._binding import Operand
from jax_aiter.loss import linear_cross_entropy
from jax_aiter.maxtext import _dense

_IGNORED = -1


def fits(call: Mapping[str, Any]) -> bool:
    """Whether the loss is a plain cross entropy, in float32, of the head's product."""
    model = call["model"]
    if type(model) is not importlib.import_module("maxtext.models.models").Transformer:
        return False  # another may have any head
    config, head = call["config"], model.decoder.config
    has_dropout = call["is_train"] and config.enable_dropout and model.decoder.dropout.rate > 0
    return bool(head.cast_logits_to_fp32) and not (
        config.z_loss_multiplier
        or head.logits_dot_in_fp32
        or head.final_logits_soft_cap
        or (head.logits_via_embedding and head.normalize_embedding_logits)
        or has_dropout  # MaxText draws its mask for a tile
        or hasattr(model.decoder, "qwix_path")
    )


def tied_operands(call: Mapping[str, Any]) -> tuple[jax.Array, jax.Array] | None:
    """x and w of a call of `attend_on_embedding`, or None if the kernels cannot take them."""
    embeddings = importlib.import_module("maxtext.layers.embeddings")
    table = embeddings._maybe_move_embedding_to_device(call["embedding_table"], call["config"])
    x, w = call["query"], table.astype(jnp.bfloat16)  # in MaxText too, whatever the model's type
    return None if _dense.operand_obstacle(x, w) else (x, w)


def total(call: Mapping[str, Any], x: jax.Array, w: Operand) -> tuple[jax.Array, jax.Array]:
    """The sum of the tokens' losses, and that of their z-losses. x is [B, T, E] and w is [V, E]."""
    model, data, config = call["model"], call["data"], call["config"]
    sharding = importlib.import_module("maxtext.utils.sharding")
    *tokens, _vocabulary = model.decoder.lm_head_axes[-1]

    def placed_like_logits(array: jax.Array) -> jax.Array:
        axes = (*tokens, None)[: array.ndim]
        placed: jax.Array = sharding.maybe_shard_with_logical(
            array, axes, model.mesh, config.shard_mode
        )
        return placed

    targets, segments = map(placed_like_logits, (data["targets"], data["targets_segmentation"]))
    targets = targets.astype(jnp.int32)
    # To MaxText, a target outside the vocabulary has a loss of 0.
    counted = (segments != 0) & (targets >= 0) & (targets < config.vocab_size)
    labels = jnp.where(counted, targets, _IGNORED)
    # The mean takes one product fewer than a sum of each token's loss.
    mean = linear_cross_entropy(
        placed_like_logits(x), w, labels, ignore_index=_IGNORED, reduction="mean"
    )
    return mean * jnp.sum(counted), jnp.zeros_like(mean)
