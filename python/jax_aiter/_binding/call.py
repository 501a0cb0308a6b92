"""The description of a kernel and of one call to it, in terms of named axes.

Shape checks, result shapes, batching, sharding and strides all follow from the names.

An axis may be derived from another: `K/128` has one entry for each 128 of K, rounded up, and
`K/32*16` has 16 for each 32. `.../128` is `...` with its last axis so derived. Devices split an
axis and those derived from it together, and only into whole blocks.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jax_aiter._binding.settings import Settings
from jax_aiter._binding.view import Layout, Shape, View

ROWS = "..."
"""In a signature: any number of axes, which reach the kernel as one."""

Option: TypeAlias = bool | int | float
Output: TypeAlias = np.dtype[Any] | tuple[np.dtype[Any], Layout] | View
"""A result's type, with or without an order in memory, or a view whose type and order it takes."""


class Derivation(NamedTuple):
    """An axis with `entries` for each `block` of the axis `source`."""

    source: str
    block: int
    entries: int

    @staticmethod
    def of(axis: str) -> Derivation:
        source, _, ratio = axis.partition("/")
        block, _, entries = ratio.partition("*")
        return Derivation(source, int(block or 1), int(entries or 1))

    def size(self, sizes: Mapping[str, int]) -> int:
        return -(-sizes[self.source] // self.block) * self.entries


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """One function of the C API.

    Attributes:
        name: Its name without `ja_`.
        signature: The axes of each tensor in its argument struct, such as `{"x": "... D"}`.
        definition: The same function in plain JAX. It takes the inputs and options by keyword, with
            `...` as one axis, and returns the outputs by name.
        split: The axes that devices may split, where an earlier one wins a contested mesh axis. An
            output that lacks a split axis is summed over it. An entry of several axes, such as
            "Hq Hk", splits them all into the same number of parts.
        any_strides: The tensors whose last axis need not be contiguous.
        xla_beats_portable: Whether, given the axes' lengths, XLA's own code is faster on an NVIDIA
            GPU than the portable kernel.
        blocks: Derived axes that no tensor has, but whose blocks devices must keep whole.
        droppable: Groups of outputs, such as "row row_scale", that are left out of a call if the
            program uses none of the group.
        in_place: The tensors that a call names both as inputs and as outputs. Each result takes
            over its operand's memory, which XLA copies first only if the program still needs it.
        overwrites: Pairs of an output and an input like it, whose memory it takes over likewise.
    """

    name: str
    signature: Mapping[str, str]
    definition: Callable[..., Mapping[str, jax.Array]]
    split: tuple[str, ...] = (ROWS,)
    any_strides: tuple[str, ...] = ()
    xla_beats_portable: Callable[[Mapping[str, int]], bool] = lambda _sizes: False
    blocks: tuple[str, ...] = ()
    droppable: tuple[str, ...] = ()
    in_place: tuple[str, ...] = ()
    overwrites: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        return self.name


class Routine(Kernel):
    """Calls that each device makes on its own part, so that what lies between them may be ragged.

    Its definition takes a `Launch` and the outputs' names, and then the inputs and options by
    keyword. The inputs are views. It returns arrays, which are reshaped to the outputs.
    """


class Buffer(NamedTuple):
    """One operand or result."""

    fields: tuple[str, ...]  # the tensors in it, which share its last axis equally
    axes: tuple[str, ...]  # of each tensor, with vmap's in front and `...` spelt out
    layout: Layout
    dtype: np.dtype[Any]

    @property
    def stored_axes(self) -> tuple[str, ...]:
        """The axes in the order of memory."""
        order = self.layout.order(len(self.axes))
        return tuple(self.axes[order.index(axis)] for axis in range(len(order)))

    @property
    def windowed_axes(self) -> set[str]:
        """The axes of which a tensor covers only a part."""
        spans = self.layout.spans(len(self.axes))
        sliced = {axis for axis, span in zip(self.stored_axes, spans, strict=True) if span}
        return sliced | set(self.axes[-1:] if len(self.fields) > 1 else ())

    def stored_shape(self, sizes: Mapping[str, int]) -> Shape:
        """The shape of a result's array."""
        parts = dict.fromkeys(self.axes[-1:], len(self.fields))
        return tuple(sizes[axis] * parts.get(axis, 1) for axis in self.stored_axes)


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """Everything about a call but its operands' shapes, so it also describes each device's part."""

    kernel: Kernel
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    options: tuple[tuple[str, Option], ...]
    settings: Settings
    rows: tuple[str, ...]  # the axes that `...` stands for
    loops: tuple[str, ...] = ()  # the axes that vmap added, outermost first
    output_sizes: tuple[tuple[str, int], ...] = ()  # of the axes that no input has
    split: tuple[tuple[str, tuple[str, ...]], ...] = ()  # in a device's part, each axis's mesh axes

    def __repr__(self) -> str:
        return self.kernel.name

    def sizes(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """The length of every axis, given the shapes of the operands."""
        sizes = dict(self.output_sizes)
        for buffer, shape in zip(self.inputs, shapes, strict=True):
            sizes.update(zip(buffer.axes, buffer.layout.shape(shape), strict=True))
        derived = (axis for buffer in self.outputs for axis in buffer.axes if axis not in sizes)
        return sizes | {axis: Derivation.of(axis).size(sizes) for axis in derived}

    def dimensions(self, field: str) -> list[tuple[str, ...]]:
        """For each axis of a tensor in the C API, the axes here that it merges."""
        names = self.kernel.signature[field].split()
        return [_spell_out(name, self.rows) for name in names]

    def kernel_shape(self, field: str, sizes: Mapping[str, int]) -> Shape:
        """A tensor's shape in the C API."""
        return tuple(math.prod(sizes[axis] for axis in x) for x in self.dimensions(field))

    @property
    def aliases(self) -> dict[int, int]:
        """For each operand whose memory a result takes over, the number of that result."""
        operands, results = ([x.fields[0] for x in side] for side in (self.inputs, self.outputs))
        aliases = {operands.index(field): results.index(field) for field in self.kernel.in_place}
        for written, read in self.kernel.overwrites:
            operand, result = operands.index(read), results.index(written)
            if self.inputs[operand]._replace(fields=(written,)) == self.outputs[result]:
                aliases[operand] = result
        return aliases

    def without_unused(self, used: Sequence[bool]) -> Call:
        """The call without the droppable outputs of which none is used."""
        needed = {field for x in itertools.compress(self.outputs, used) for field in x.fields}
        groups = (group.split() for group in self.kernel.droppable)
        dropped = {field for group in groups if needed.isdisjoint(group) for field in group}
        kept = tuple(buffer for buffer in self.outputs if dropped.isdisjoint(buffer.fields))
        return dataclasses.replace(self, outputs=kept)

    def mapped(self, batched: Sequence[bool]) -> Call:
        """The call with a new leading axis on the batched inputs and on every output."""
        loop = f"loop{len(self.loops)}"

        def extend(buffer: Buffer, wanted: bool = True) -> Buffer:
            return buffer._replace(axes=(loop, *buffer.axes)) if wanted else buffer

        return dataclasses.replace(
            self,
            inputs=tuple(map(extend, self.inputs, batched)),
            outputs=tuple(map(extend, self.outputs)),
            loops=(loop, *self.loops),
        )


def describe(
    kernel: Kernel,
    inputs: Mapping[str, View],
    outputs: Mapping[str, Output],
    options: Mapping[str, Option],
    output_sizes: Mapping[str, int],
    settings: Settings,
) -> Call:
    """Raises ValueError unless the inputs fit the kernel's signature."""
    row_count = max(
        (
            operand.ndim - len(kernel.signature[field].split()) + 1
            for field, operand in inputs.items()
            if ROWS in kernel.signature[field]
        ),
        default=0,
    )
    rows = tuple(f"row{index}" for index in range(row_count))

    def axes(field: str) -> tuple[str, ...]:
        return _spell_out(kernel.signature[field], rows)

    def result(names: str, like: Output) -> Buffer:
        fields = tuple(names.split())
        if isinstance(like, View):
            like = (like.dtype, like.layout.without_window())
        dtype, layout = like if isinstance(like, tuple) else (like, Layout())
        return Buffer(fields, axes(fields[0]), layout, dtype)

    sizes = dict(output_sizes)
    for field, operand in inputs.items():
        if any(map(jax.export.is_symbolic_dim, operand.base.shape)):
            raise ValueError(
                f"{kernel.name}: {field} needs a fixed shape, not {operand.base.shape}"
            )
        expected = [
            sizes.setdefault(*pair) for pair in zip(axes(field), operand.shape, strict=False)
        ]
        if len(axes(field)) != operand.ndim or tuple(expected) != operand.shape:
            raise ValueError(_mismatch(kernel, inputs))
    if any(Derivation.of(axis).size(sizes) != size for axis, size in sizes.items()):
        raise ValueError(_mismatch(kernel, inputs))
    return Call(
        kernel,
        tuple(Buffer((field,), axes(field), x.layout, x.dtype) for field, x in inputs.items()),
        tuple(result(names, like) for names, like in outputs.items()),
        tuple(options.items()),
        settings,
        rows,
        output_sizes=tuple(output_sizes.items()),
    )


def _spell_out(names: str, rows: Sequence[str]) -> tuple[str, ...]:
    return tuple(names.replace(ROWS, " ".join(rows)).split())


def _mismatch(kernel: Kernel, inputs: Mapping[str, View]) -> str:
    wanted = (f"{field} [{', '.join(kernel.signature[field].split())}]" for field in inputs)
    given = (f"{field} {list(operand.shape)}" for field, operand in inputs.items())
    return f"{kernel.name}: the shapes must be {', '.join(wanted)}; got {', '.join(given)}"
