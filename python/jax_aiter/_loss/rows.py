"""The kernels of jax_aiter/cross_entropy.h."""

import jax
import jax.numpy as jnp

from jax_aiter._binding import Kernel
from jax_aiter._binding.checks import F32


def _with_label(
    logits: jax.Array, labels: jax.Array, label_logits: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The logits that count, and where the labels are."""
    is_label = labels[:, None] == jnp.arange(logits.shape[1])
    return jnp.where(is_label, label_logits[:, None], logits.astype(F32)), is_label


def _definition(
    logits: jax.Array, labels: jax.Array, label_logits: jax.Array, lse: jax.Array | None = None
) -> dict[str, jax.Array]:
    logits, is_label = _with_label(logits, labels, label_logits)
    lse = jax.nn.logsumexp(logits, axis=1) if lse is None else lse
    return {"loss": jnp.where(is_label.any(axis=1), lse - label_logits, 0), "lse": lse}


def _backward_definition(
    dloss: jax.Array, lse: jax.Array | None = None, **row: jax.Array
) -> dict[str, jax.Array]:
    forward = _definition(**row, lse=lse)
    logits, is_label = _with_label(**row)
    shares = jnp.exp(logits - forward["lse"][:, None])
    return {"loss": forward["loss"], "logits": dloss[:, None] * (shares - is_label)}


def _fused_definition(
    x: jax.Array, w: jax.Array, dloss: jax.Array, labels: jax.Array, label_logits: jax.Array
) -> dict[str, jax.Array]:
    products = jnp.matmul(x, w.T, preferred_element_type=F32).astype(x.dtype)
    logits, is_label = _with_label(products, labels, label_logits)
    powers = jnp.exp(logits - logits.max(axis=1, keepdims=True))
    others = powers.sum(axis=1, keepdims=True, where=~is_label)
    return {
        "loss": _definition(products, labels, label_logits)["loss"],
        "dlogits": jnp.where(is_label, -others, powers),
        "factors": dloss / powers.sum(axis=1),
    }


_SIGNATURE = {
    "x": "... K",
    "w": "V K",
    **dict.fromkeys(("logits", "dlogits"), "... V"),
    **dict.fromkeys(("labels", "label_logits", "loss", "lse", "dloss", "factors"), "..."),
}
FORWARD = Kernel("cross_entropy", _SIGNATURE, _definition)
BACKWARD = Kernel("cross_entropy_backward", _SIGNATURE, _backward_definition, in_place=("logits",))
FUSED = Kernel("gemm_cross_entropy", _SIGNATURE, _fused_definition, any_strides=("x", "w"))
