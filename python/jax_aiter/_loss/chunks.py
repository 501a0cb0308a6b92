"""The losses of one device's tokens and their gradients, a chunk of tokens at a time.

A device may hold only a part of the vocabulary. Then the devices join each chunk's log-sum-exp, and
each gives a term of the losses and of x's gradient: a token's loss comes from where its label is.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_aiter import _dense
from jax_aiter._binding import Launch, Routine, View
from jax_aiter._binding.checks import F32
from jax_aiter._binding.sharding import vary_together
from jax_aiter._loss import rows

_FEWEST_TO_CUT = 128  # tokens; a GEMM's tile
_ROWS = 512  # tokens enough that a product's time is its arithmetic, and not reading w
_MOST_ROUNDINGS = 4  # of a 16-bit sum, which then has 1.6 times the error of one
_F16_GRADIENT = 2.0**14  # the largest that a logit's is stored as


def gradient_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """That of unfinished gradients. Float16 has too little range for a loss's scale."""
    return dtype if dtype == jnp.bfloat16 else F32


class _Tokens(NamedTuple):
    x: jax.Array
    labels: jax.Array  # counted from this device's first row of w
    dloss: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _Head:
    """One device's part of w."""

    launch: Launch
    w: View
    mesh_axes: tuple[str, ...]  # those that split the vocabulary

    def losses(self, chunk: _Tokens) -> jax.Array:
        loss, lse = self.launch(rows.FORWARD, self._rows(chunk), {"loss": F32, "lse": F32})
        if not self.mesh_axes:
            return loss.base
        is_own = (chunk.labels >= 0) & (chunk.labels < self.w.shape[0])
        return jnp.where(is_own, loss.base + (self._joined(lse.base) - lse.base), 0)

    def gradients(
        self, chunk: _Tokens, total: jax.Array | np.dtype[Any]
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        """Adds the chunk's term to w's gradient, whose axes are as in memory, or starts that with
        the given type. Beside it come the losses and x's gradient."""
        loss, dlogits, factors = self._differentiate(chunk)
        x = chunk.x if factors is None else (chunk.x * factors).astype(chunk.x.dtype)
        dx = _dense.product(self.launch, dlogits, self.w.T, gradient_type(self.w.dtype)).base
        dx = dx if factors is None else (dx * factors).astype(dx.dtype)
        pair = (View(x).T, dlogits.T) if self.w.is_transposed else (dlogits.T, View(x).T)
        if isinstance(total, np.dtype):
            dw = _dense.product(self.launch, *pair, total)
        else:
            dw = _dense.add_product(self.launch, View(total), *pair)
        return dw.base, (loss.base, dx)

    def _differentiate(self, chunk: _Tokens) -> tuple[View, View, jax.Array | None]:
        """The losses, the logits' gradient, and a column of factors that it has yet to be given."""
        assert chunk.dloss is not None
        dloss = {"dloss": View(chunk.dloss)}
        if self._fuses():
            inputs = {"x": View(chunk.x), "w": self.w, **dloss, **self._labels(chunk)}
            outputs = {"loss": F32, "dlogits": self.w.dtype, "factors": F32}
            loss, dlogits, factors = self.launch(rows.FUSED, inputs, outputs)
            return loss, dlogits, factors.base[:, None]
        inputs = self._rows(chunk)
        if self.mesh_axes:
            _, lse = self.launch(rows.FORWARD, inputs, {"loss": F32, "lse": F32})
            inputs["lse"] = View(self._joined(lse.base))
        outputs = {"logits": self.w.dtype, "loss": F32}
        dlogits, loss = self.launch(rows.BACKWARD, inputs | dloss, outputs)
        return loss, dlogits, None

    def _fuses(self) -> bool:
        """Factors need bfloat16's range and whole rows. On NVIDIA cards other than Hopper, a
        product that is made apart can go to XLA, which is faster."""
        target = self.launch.settings.targets[0]
        is_untuned = target.platform == "cuda" and target.arch != 90
        return self.w.dtype == jnp.bfloat16 and not self.mesh_axes and not is_untuned

    def _rows(self, chunk: _Tokens) -> dict[str, View]:
        """The row kernels' inputs."""
        logits = _dense.product(self.launch, View(chunk.x), self.w, self.w.dtype)
        return {"logits": logits, **self._labels(chunk)}

    def _labels(self, chunk: _Tokens) -> dict[str, View]:
        """Only 16-bit logits get the fastest GEMMs, so the one logit of a row whose rounding would
        pass whole into the loss is made apart, in float32."""
        label_rows = self.w.to_array().at[chunk.labels].get(mode="clip")
        return {
            "labels": View(chunk.labels),
            "label_logits": View(jnp.sum(chunk.x.astype(F32) * label_rows.astype(F32), axis=1)),
        }

    def _joined(self, lse: jax.Array) -> jax.Array:
        top = lax.pmax(lse, self.mesh_axes)
        joined: jax.Array = top + jnp.log(lax.psum(jnp.exp(lse - top), self.mesh_axes))
        return joined


def _count_chunks(tokens: int, depth: int) -> int:
    """Many chunks need a float32 sum of w's gradient, which a few larger ones undercut at first."""
    if tokens <= _FEWEST_TO_CUT:
        return 1
    if tokens <= 8 * depth:
        return min(max(-(-tokens // _ROWS), 2), _MOST_ROUNDINGS)
    return max(2, -(-tokens // max(depth, _ROWS)))


def _cut(tokens: _Tokens, count: int) -> _Tokens:
    """Equal chunks along a new axis, filled up with tokens that have no gradient."""
    size = -(-len(tokens.x) // count)

    def cut(array: jax.Array) -> jax.Array:
        padding = [(0, count * size - len(array))] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(count, size, *array.shape[1:])

    chunks: _Tokens = jax.tree.map(cut, tokens)
    return chunks


def _join(chunks: jax.Array, tokens: int) -> jax.Array:
    return lax.collapse(chunks, 0, 2)[:tokens]


def _sum_over(head: _Head, chunks: _Tokens) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A loop, since XLA may run unrolled chunks side by side, and so hold all the logits."""
    count = len(chunks.x)
    dtype = F32 if count > _MOST_ROUNDINGS else gradient_type(head.w.dtype)

    def step(total: jax.Array, chunk: _Tokens) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        return head.gradients(chunk, total)

    # A first chunk outside the loop spares zeroing the sum, but XLA unrolls a loop of one turn.
    if count == 2:
        shape = head.w.shape[::-1] if head.w.is_transposed else head.w.shape
        dw, _ = vary_together([jnp.zeros(shape, dtype), chunks.x])
        dw, each = lax.scan(step, dw, chunks)
        return *each, dw
    dw, first = head.gradients(jax.tree.map(lambda x: x[0], chunks), dtype)
    dw, rest = lax.scan(step, dw, jax.tree.map(lambda x: x[1:], chunks))
    loss, dx = (jnp.concatenate([one[None], more]) for one, more in zip(first, rest, strict=True))
    return loss, dx, dw


def _gradients(head: _Head, tokens: _Tokens) -> dict[str, jax.Array]:
    assert tokens.dloss is not None
    unit: jax.Array | float = 1.0
    if head.w.dtype == jnp.float16:  # where a small probability times a small dloss would vanish
        unit = jnp.max(abs(tokens.dloss), initial=2.0**-100) / _F16_GRADIENT
        tokens = tokens._replace(dloss=tokens.dloss / unit)
    count = _count_chunks(*tokens.x.shape)
    loss, dx, dw = _sum_over(head, _cut(tokens, count))
    return {
        "loss": _join(loss, len(tokens.x)),
        "dx": _join(dx, len(tokens.x)) * unit,
        "dw": (dw * unit).astype(dx.dtype),
    }


def _on_device(
    manual_axes: tuple[str, ...],
    launch: Launch,
    wanted: Sequence[str],
    x: View,
    w: View,
    labels: View,
    dloss: View | None = None,
) -> dict[str, jax.Array]:
    head = _Head(launch, w, (*manual_axes, *launch.mesh_axes("V")))
    ids = labels.to_array()
    first = lax.axis_index(head.mesh_axes) * w.shape[0] if head.mesh_axes else 0
    # A token without a label may be padding, whose NaN even a gradient of 0 would spread.
    tokens = _Tokens(
        jnp.where(ids[:, None] >= 0, x.to_array(), 0),
        ids - first,
        dloss.to_array() if dloss else None,
    )
    if list(wanted) != ["loss"]:
        return _gradients(head, tokens)
    # Small chunks, because XLA may run this loop while a backward pass holds its own logits.
    count = max(-(-len(ids) // min(max(len(ids) // 8, _FEWEST_TO_CUT), _ROWS)), 1)
    return {"loss": _join(lax.map(head.losses, _cut(tokens, count)), len(ids))}


@functools.cache
def routine(manual_axes: tuple[str, ...]) -> Routine:
    """Its labels are in the vocabulary, or -1 where dloss is 0.

    Args:
        manual_axes: Those of a `shard_map` that split the vocabulary. The caller sums over them.
    """
    signature = {
        **dict.fromkeys(("x", "dx"), "... K"),
        **dict.fromkeys(("w", "dw"), "V K"),
        **dict.fromkeys(("labels", "loss", "dloss"), "..."),
    }
    return Routine(
        "linear_cross_entropy",
        signature,
        functools.partial(_on_device, manual_axes),
        split=("...", "V"),
        droppable=("dx", "dw"),
    )
