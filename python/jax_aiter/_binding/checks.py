"""Checks of types and options that the operators share. `call` checks the shapes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_aiter._binding.view import Operand, Shape, View, view

F32, I32 = np.dtype(np.float32), np.dtype(np.int32)
HALF_TYPES = (np.dtype(jnp.bfloat16), np.dtype(np.float16))
FLOAT_TYPES = (*HALF_TYPES, F32)
U8, I8, I4 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(jnp.int4)
E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
FP8_TYPES = (E4M3, E5M2, np.dtype(jnp.float8_e4m3fnuz))


def require_one_type(
    operator: str, allowed: Sequence[np.dtype[Any]], **operands: View | None
) -> None:
    """Raises TypeError unless the operands that are given share one of the allowed types."""
    types = {name: operand.dtype for name, operand in operands.items() if operand is not None}
    if not any(all(dtype == choice for dtype in types.values()) for choice in allowed):
        wanted = " or ".join(dtype.name for dtype in allowed)
        each = " of one type," if len(types) > 1 else ""
        given = ", ".join(f"{name} is {dtype.name}" for name, dtype in types.items())
        raise TypeError(
            f"{operator}: {', '.join(types)} must be{each} {wanted}, but {given}; cast with astype"
        )


def as_indices(x: Operand) -> Operand:
    """64 bits saturate, where `jit` would wrap an invalid index into a valid one."""
    if getattr(x, "dtype", None) not in (np.int64, np.uint64):
        return x
    array = x if isinstance(x, np.ndarray) else view(x).to_array()
    least = max(np.iinfo(I32).min, np.iinfo(array.dtype).min)
    return array.clip(least, np.iinfo(I32).max).astype(I32)


def require_arrays(operator: str, **operands: object) -> None:
    for name, operand in operands.items():
        if operand is None:
            raise TypeError(f"{operator}: {name} must be an array, not None")


def require_shape(operator: str, name: str, x: View, *choices: Shape, remedy: str = "") -> None:
    if x.shape not in choices:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(choices))
        raise ValueError(
            f"{operator}: {name} has shape {list(x.shape)}, but must have {wanted}{remedy}"
        )


def require_product(operator: str, *, packed: bool = False, **operands: View) -> None:
    """The first operand is [..., K], and the others are [N, K], or if packed [N, K / 2]."""
    (first, a), *weights = operands.items()
    depth = tuple(-(-size // (1 + packed)) for size in a.shape[-1:])
    if not depth or any(
        b.shape != (*weights[0][1].shape[:1], *depth) or b.ndim != 2 for _, b in weights
    ):
        wanted = (f"{name} [N, K{' / 2' * packed}]" for name, _ in weights)
        given = ", ".join(f"{name} {list(x.shape)}" for name, x in operands.items())
        raise ValueError(
            f"{operator}: the shapes must be {first} [..., K], {', '.join(wanted)}; got {given}"
        )


def static_dtype(
    operator: str, name: str, value: Any, allowed: Sequence[np.dtype[Any]]
) -> np.dtype[Any]:
    with contextlib.suppress(TypeError):
        if np.dtype(value) in allowed:
            return allowed[allowed.index(np.dtype(value))]
    wanted = " or ".join(dtype.name for dtype in allowed)
    raise TypeError(f"{operator}: {name} must be {wanted}, not {getattr(value, '__name__', value)}")


def static_float(operator: str, name: str, value: Any, *, minimum: float = -math.inf) -> float:
    """An option as a Python float that is finite in f32."""
    number = _static_scalar(operator, name, value)  # an integer may be too large for any float
    if not (abs(number) <= _F32_MAX and number >= minimum):
        bound = "" if minimum == -math.inf else f" and at least {minimum:g}"
        raise ValueError(f"{operator}: {name} must be finite in float32{bound}, not {number}")
    return float(number)


def static_int(operator: str, name: str, value: Any, *, minimum: int) -> int:
    value = _static_scalar(operator, name, value)
    if not isinstance(value, int):
        raise TypeError(f"{operator}: {name} takes integers, not {value!r}")
    if value < minimum:
        raise ValueError(f"{operator}: {name} must be at least {minimum}, not {value}")
    return int(value)


def static_bool(operator: str, name: str, value: Any) -> bool:
    value = _static_scalar(operator, name, value)
    if value not in (False, True):
        raise TypeError(f"{operator}: {name} must be True or False, not {value!r}")
    return bool(value)


_F32_MAX = float(np.finfo(np.float32).max)


def _static_scalar(operator: str, name: str, value: object) -> Any:
    """A Python number: inside `jit`, comparing even a concrete JAX scalar would be traced."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{operator}: {name} is static, so it cannot be a traced value")
    if not isinstance(value, jax.Array | np.ndarray | np.generic) or value.ndim:
        raise TypeError(f"{operator}: {name} must be a scalar, not {value!r}")
    return np.asarray(value).item()
