"""A Llama on jax-aiter's operators."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_aiter.activation import silu_and_mul
from jax_aiter.gemm import gemm, gemm_fp8_bf16
from jax_aiter.gemm_fp4 import gemm_fp4_bf16
from jax_aiter.loss import linear_cross_entropy
from jax_aiter.mha import flash_attn_func
from jax_aiter.mlp import gated_mlp
from jax_aiter.recipe.llama import Config, Layer, Packing, Params, Rotary, embed, packing_of
from jax_aiter.recipe.shard import WHOLE, Shard
from jax_aiter.rmsnorm import rms_norm, rms_norm_with_add
from jax_aiter.rope import rope_qkv

Linear = Callable[[jax.Array, jax.Array], jax.Array]

LINEARS: dict[str, Callable[..., jax.Array]] = {
    "bf16": gemm,
    "fp8": gemm_fp8_bf16,
    "mxfp4": gemm_fp4_bf16,
}
"""A layer's products in each precision. All take and return bf16, so nothing else changes."""

# Attention's result is small and dear, so remat keeps it and runs that kernel only once.
_KEPT = jax.checkpoint_policies.save_only_these_names("context")


def linear_on(shard: Shard, precision: str) -> Linear:
    """The product with a weight of which FSDP leaves a device only some rows."""
    if precision == "bf16":
        return lambda x, weight: gemm(x, shard.gather(weight))
    return functools.partial(LINEARS[precision], gather_axis=shard.fsdp)  # it travels quantised


def split_and_rotate(
    qkv: jax.Array, rotary: Rotary, positions: jax.Array | None, config: Config
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """q, k and v as [..., heads, head_dim], from their joint projection."""
    heads = qkv.reshape(*qkv.shape[:-1], -1, config.head_dim)
    return rope_qkv(heads, *rotary, positions, kv_heads=config.kv_heads)


def self_attention(
    x: jax.Array, layer: Layer, rotary: Rotary, packing: Packing, config: Config, linear: Linear
) -> jax.Array:
    batch, length, _ = x.shape
    q, k, v = split_and_rotate(linear(x, layer.qkv), rotary, packing.positions, config)
    (attended,) = flash_attn_func(
        q, k, v, causal=True, deterministic=False, segment_ids=packing.segment_ids
    )
    return linear(attended.reshape(batch, length, -1), layer.out)


def mlp(x: jax.Array, layer: Layer, precision: str, shard: Shard) -> jax.Array:
    if precision == "bf16":
        return gated_mlp(x, shard.gather(layer.gate_up), None, shard.gather(layer.down))
    linear = linear_on(shard, precision)
    return linear(silu_and_mul(linear(x, layer.gate_up)), layer.down)


def decoder_layer(
    stream: jax.Array,
    update: jax.Array | None,
    layer: Layer,
    rotary: Rotary,
    packing: Packing,
    config: Config,
    precision: str,
    shard: Shard,
) -> tuple[jax.Array, jax.Array]:
    """Maps the residual stream and an update not yet added to it to the next such pair.

    Each addition waits for the norm that follows it, which does both in one pass over memory.
    """
    linear = linear_on(shard, precision)
    if update is None:
        x = rms_norm(stream, layer.attention_norm, config.norm_epsilon)
    else:
        x, stream = rms_norm_with_add(update, stream, layer.attention_norm, config.norm_epsilon)
    update = shard.sum(self_attention(x, layer, rotary, packing, config, linear))
    x, stream = rms_norm_with_add(update, stream, layer.mlp_norm, config.norm_epsilon)
    return stream, shard.sum(mlp(x, layer, precision, shard))


def decoder(
    stream: jax.Array,
    layers: list[Layer],
    rotary: Rotary,
    config: Config,
    *,
    segment_ids: jax.Array | None = None,
    remat: bool = False,
    precision: str = "bf16",
    shard: Shard = WHOLE,
) -> jax.Array:
    """Runs bf16 [batch, length, width] through the layers, of which there is at least one."""
    apply = functools.partial(decoder_layer, config=config, precision=precision, shard=shard)
    run = jax.checkpoint(apply, policy=_KEPT) if remat else apply
    packing = packing_of(segment_ids)
    stream, update = run(stream, None, layers[0], rotary, packing)
    for layer in layers[1:]:
        stream, update = run(stream, update, layer, rotary, packing)
    return stream + update


def features_and_head(
    params: Params,
    tokens: jax.Array,
    rotary: Rotary,
    config: Config,
    *,
    segment_ids: jax.Array | None = None,
    remat: bool = False,
    precision: str = "bf16",
    shard: Shard = WHOLE,
) -> tuple[jax.Array, jax.Array]:
    """Maps int [batch, length] to the two factors of the logits.

    With `segment_ids`, each of the documents in a row is computed as if it were alone.
    """
    x, layers, norm, head = embed(params, tokens, shard)
    x = decoder(
        x,
        layers,
        rotary,
        config,
        segment_ids=segment_ids,
        remat=remat,
        precision=precision,
        shard=shard,
    )
    return rms_norm(x, norm, config.norm_epsilon), head


def logits(
    params: Params, tokens: jax.Array, rotary: Rotary, config: Config, **options: Any
) -> jax.Array:
    """bf16 [batch, length, vocab_size]. The options are those of `features_and_head`."""
    return gemm(*features_and_head(params, tokens, rotary, config, **options))


def loss(
    params: Params, tokens: jax.Array, labels: jax.Array, *, shard: Shard = WHOLE, **options: Any
) -> jax.Array:
    """The mean cross entropy of those logits, which are never all stored, over labels but -100."""
    x, head = features_and_head(params, tokens, shard=shard, **options)
    return linear_cross_entropy(x, head, labels, reduction="mean", axis_name=shard.tp)
