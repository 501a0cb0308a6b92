"""The product of MaxText's `DenseGeneral` on the GEMM kernels.

`layer` is the `DenseGeneral`, and `call` has the arguments of `_compute_dot_general_nnx` by name.
A weight's summed axes come first: it is [E, F], [F, E], [E, H, D] or [H, D, E].
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax

from jax_aiter._binding.checks import HALF_TYPES
from jax_aiter._binding.sharding import shard_as
from jax_aiter._dot_general import dot_general, merged_axes, split_last_axis
from jax_aiter.gemm import gemm_fp8_bf16
from jax_aiter.gemm_fp4 import gemm_fp4_bf16
from jax_aiter.maxtext._selection import FP4, FP8, Selection
from jax_aiter.views import View, view

_ATTENTION_AXES = {"embed_attn", "heads", "q_heads", "kv_heads", "q_lora", "kv_lora"}
_FP4_DEPTH = 64  # AMD's recipe keeps a layer in 16 bits unless this divides its K


def obstacle(layer: Any, call: Mapping[str, Any]) -> str | None:
    """What keeps a call from the kernels."""
    if layer is None:
        return "products outside DenseGeneral, such as a router's"
    if hasattr(layer, "qwix_path"):  # Qwix works by intercepting `lax.dot_general`
        return "dense layers that Qwix rewrites, as for LoRA"
    if layer.quant is not None or call["kernel_scale"] is not None:
        return "dense layers that MaxText quantises"
    return operand_obstacle(call["inputs"], call["kernel"])


def operand_obstacle(inputs: jax.Array, kernel: jax.Array) -> str | None:
    if not (inputs.dtype == kernel.dtype and inputs.dtype in HALF_TYPES):
        return f"dense layers of {inputs.dtype} x {kernel.dtype}"
    specs = (jax.typeof(x).sharding.spec for x in (inputs, kernel))
    if any(spec.reduced or spec.unreduced for spec in specs):
        return "dense layers whose gradient's all-reduce is deferred"
    return None


def multiply(selection: Selection, layer: Any, call: Mapping[str, Any], placed: Any) -> jax.Array:
    """`placed` is the result's sharding on an explicit mesh, or None."""
    inputs, kernel, summed = call["inputs"], call["kernel"], tuple(call["axis"])
    leading = tuple(range(len(summed)))
    numbers = (summed, leading), ((), ())
    product = _quantized(selection, set(layer.kernel_axes), math.prod(kernel.shape[: len(summed)]))
    if product is None:
        return dot_general(inputs, kernel, numbers, out_sharding=placed)

    plain = functools.partial(lax.dot_general, dimension_numbers=numbers, out_sharding=placed)
    (result,) = jax.make_jaxpr(plain)(inputs, kernel).out_avals
    rows = [(axis,) for axis in range(inputs.ndim) if axis not in summed]
    a = merged_axes(inputs, [*rows, summed])
    b = merged_axes(kernel, [leading, tuple(range(len(summed), kernel.ndim))])
    out = split_last_axis(product(a, view(b).T), kernel.shape[len(summed) :])
    return shard_as(out, result.sharding)


def _quantized(
    selection: Selection, axes: set[str | None], depth: int
) -> Callable[[jax.Array, View], jax.Array] | None:
    """The product for a weight with these logical axes, or None for 16 bits, as for the logits."""
    is_attention = not axes.isdisjoint(_ATTENTION_AXES)
    if not (is_attention or "mlp" in axes):
        return None
    if selection.quantization == FP8:
        return gemm_fp8_bf16
    is_wanted = selection.quantization == FP4 and (selection.fp4_attention or not is_attention)
    if is_wanted and depth % _FP4_DEPTH == 0:
        return functools.partial(gemm_fp4_bf16, recipe=selection.recipe)
    return None
