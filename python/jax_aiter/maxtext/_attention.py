"""MaxText's `AttentionOp.apply_attention` on the flash kernel.

`op` is the `AttentionOp`, and `call` has the method's arguments by name.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_aiter._attention.arguments import MAX_HEAD_SIZE
from jax_aiter._binding.checks import HALF_TYPES
from jax_aiter.mha import flash_attn_func

_TYPES = ("global", "local_sliding", "mla", "full")
_EXTRA_INPUTS = (
    "previous_chunk",
    "bidirectional_mask",
    "indexer_mask",
    "compressed_mask",
    "decoder_segment_ids_kv",
)


def obstacle(op: Any, call: Mapping[str, Any]) -> str | None:
    """What keeps a call from the kernel, worded to follow "attention with"."""
    query, key, value = call["query"], call["key"], call["value"]
    if call["model_mode"] != "train":
        return "a KV cache"
    if op.attention_type.value not in _TYPES:
        return f"attention_type={op.attention_type.value}"
    if op.attention_type.value == "local_sliding" and (op.sliding_window_size or 0) < 1:
        return f"sliding_window_size={op.sliding_window_size}"
    if op._context_parallel_size() > 1 or call["sequence_load_balanced"]:
        return "context parallelism"
    for name in _EXTRA_INPUTS:
        if call[name] is not None:
            return name
    if call["record_max_logits"]:
        return "record_max_logits"
    for name in ("moba", "sa_q_prescaled_log2e"):
        if getattr(op.config, name):
            return name
    if not (query.dtype == key.dtype == value.dtype and query.dtype in HALF_TYPES):
        return f"{query.dtype} queries, {key.dtype} keys and {value.dtype} values"
    if max(query.shape[-1], value.shape[-1]) > MAX_HEAD_SIZE:
        return f"heads of more than {MAX_HEAD_SIZE} features"
    if query.shape[1] != key.shape[1] and op.attention_type.value != "full":
        return "a causal mask that is not square"  # MaxText aligns the other corner
    return None


def attend(op: Any, call: Mapping[str, Any]) -> jax.Array:
    """The normalised output, [B, T, Hq, Dv]."""
    kind, sinks = op.attention_type.value, call["sinks"]
    return flash_attn_func(
        call["query"],
        call["key"],
        call["value"],
        softmax_scale=1.0,  # MaxText has scaled the query, or its projection's weights
        causal=kind != "full",
        window_size=(op.sliding_window_size - 1, 0) if kind == "local_sliding" else (-1, -1),
        deterministic=False,
        softcap=op.attn_logits_soft_cap or 0.0,
        sinks=None if sinks is None else sinks.astype(jnp.float32),
        segment_ids=call["decoder_segment_ids"],
    )[0]
