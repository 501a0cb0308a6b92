"""Wraps MaxText's functions, and puts them back."""

import contextlib
import contextvars
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_aiter._binding import Operand
from jax_aiter._binding.checks import static_bool
from jax_aiter._binding.settings import read_switch
from jax_aiter.gemm_fp4 import Fp4Recipe
from jax_aiter.maxtext import _attention, _dense, _loss, _mlp
from jax_aiter.maxtext._selection import BF16, FP4, Selection
from jax_aiter.views import view

VERSIONS = ("0.2.7",)
"""The releases of MaxText that `enable` accepts.

Another may have a mask or a scale that these hooks would silently leave out.
"""

_Function = Callable[..., Any]
_Head = tuple[jax.Array, Operand] | None  # x and w, or None if the kernels cannot take them

_requested = Selection()  # by `enable`
_active = Selection()  # by that and the last configuration
_originals: list[tuple[object, str, _Function]] = []
# MaxText's product is not told which layer it belongs to.
_layer: contextvars.ContextVar[Any] = contextvars.ContextVar("layer", default=None)
_is_probing = contextvars.ContextVar("is_probing", default=False)
# While this is a list, the head's product puts its operands there, and is not computed.
_heads: contextvars.ContextVar[list[_Head] | None] = contextvars.ContextVar("heads", default=None)


def enable(
    *,
    attention: str | None = None,
    quantization: str | None = None,
    recipe: Fp4Recipe | None = None,
    fp4_attention: bool | None = None,
) -> None:
    """Makes MaxText accept our settings, and run on our kernels what they select.

    Call it before `pyconfig.initialize`. The selection holds for the whole process, and each
    configuration that is read makes it anew. A change of selection clears JAX's in-memory caches.

    Args:
        attention: "aiter_flash", for a configuration that does not say so itself.
        quantization: The same for "aiter_bf16", "aiter_fp8" or "aiter_fp4".
        recipe: That of "aiter_fp4". By default, the one that the environment gives.
        fp4_attention: Whether "aiter_fp4" covers attention's projections as well as the MLP. By
            default, whether `AITER_FP4_ATTN=1`.

    Raises:
        ImportError: MaxText is missing, or its version is not in `VERSIONS`.
        TypeError: `recipe` or `fp4_attention` has the wrong type.
        ValueError: `attention` or `quantization` is unknown.
    """
    global _requested
    if fp4_attention is None:
        fp4_attention = read_switch("AITER_FP4_ATTN", default=False)
    fp4_attention = static_bool("enable", "fp4_attention", fp4_attention)
    selection = Selection(attention, quantization, recipe, fp4_attention)
    if not _originals:
        require_known_version()
        _install()
    _requested = selection
    _activate(selection)


def disable() -> None:
    """Gives MaxText its own functions back. It does nothing if `enable` was not called."""
    while _originals:
        setattr(*_originals.pop())
    _activate(Selection())


def require_known_version() -> None:
    remedy = f"Run `pip install maxtext=={VERSIONS[-1]}`, with the extra for your hardware"
    try:
        maxtext = importlib.import_module("maxtext")
    except ModuleNotFoundError as error:
        if error.name != "maxtext":
            raise
        raise ImportError(f"MaxText is not installed. {remedy}") from None
    version = getattr(maxtext, "__version__", "of an unknown version")
    if version not in VERSIONS:
        known = ", ".join(VERSIONS)
        raise ImportError(f"MaxText {version} is installed, but the hooks fit {known}. {remedy}")


def _activate(selection: Selection) -> None:
    global _active
    if selection != _active:
        jax.clear_caches()  # the selection is in no key of theirs
    _active = selection


def _install() -> None:
    pyconfig, attention_op, linears, decoders, tiling = (
        importlib.import_module(f"maxtext.{name}")
        for name in (
            "configs.pyconfig",
            "layers.attention_op",
            "layers.linears",
            "layers.nnx_decoders",
            "utils.vocabulary_tiling",
        )
    )
    _wrap(pyconfig, "_prepare_for_pydantic", _read_configuration)
    _wrap(attention_op.AttentionOp, "apply_attention", _apply_attention)
    _wrap(linears.DenseGeneral, "__call__", _call_layer)
    _wrap(linears.DenseGeneral, "_dot_general_gathering_kernel_once", _gather_once)
    _wrap(linears, "_compute_dot_general_nnx", _multiply)
    _wrap(linears.MlpBlock, "__call__", _call_mlp)
    _wrap(decoders.NNXDecoder, "minimal_policy", _minimal_policy)
    _wrap(decoders, "attend_on_embedding", _multiply_tied)
    _wrap(tiling, "vocab_tiling_nnx_loss", _tiled_loss)
    # The trainer copies that name when it is imported, which is too heavy a step to take here.
    if train := sys.modules.get("maxtext.trainers.pre_train.train"):
        _wrap(train, "vocab_tiling_nnx_loss", _tiled_loss)


def _wrap(owner: object, name: str, hook: Callable[[_Function, dict[str, Any]], Any]) -> None:
    """The hook gets the original function, and all of a call's arguments by name."""
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return hook(original, bound.arguments)

    _originals.append((owner, name, original))
    setattr(owner, name, wrapper)


@contextlib.contextmanager
def _holding(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _read_configuration(original: _Function, call: dict[str, Any]) -> Any:
    """MaxText has merged its files, arguments and variables by now, and has checked nothing."""
    selection, keys = _requested.configured(call["raw_keys"])
    _activate(selection)
    return original(**{**call, "raw_keys": keys})


def _apply_attention(original: _Function, call: dict[str, Any]) -> Any:
    if _active.attention:
        obstacle = _attention.obstacle(call["self"], call)
        if obstacle is None:
            return _attention.attend(call["self"], call), None, None
        _active.decline(f"attention with {obstacle}")
    return original(**call)


def _call_layer(original: _Function, call: dict[str, Any]) -> Any:
    with _holding(_layer, call["self"]):
        return original(**call)


def _gather_once(original: _Function, call: dict[str, Any]) -> Any:
    if _active.quantization:
        _active.decline("the query's projection with query_proj_kernel_gather_once")
    return original(**call)


def _multiply(original: _Function, call: dict[str, Any]) -> Any:
    if _is_probing.get():
        return call
    if (heads := _heads.get()) is not None:
        is_served = _dense.obstacle(_layer.get(), call) is None
        heads.append((call["inputs"], view(call["kernel"]).T) if is_served else None)
        return jnp.zeros(())
    if _active.quantization:
        obstacle = _dense.obstacle(_layer.get(), call)
        if obstacle is None:
            rank = call["inputs"].ndim + call["kernel"].ndim - 2 * len(call["axis"])
            sharding = importlib.import_module("maxtext.utils.sharding")
            placed = sharding.truncate_out_sharding(call["out_sharding"], rank)
            return _dense.multiply(_active, _layer.get(), call, placed)
        _active.decline(obstacle)
    return original(**call)


def _call_mlp(original: _Function, call: dict[str, Any]) -> Any:
    """A block that is not fused needs no warning: its products still come to `_multiply`."""
    block = call["self"]
    if _active.quantization == BF16 and _mlp.fits(block, call):
        layers = _mlp.layers(block)
        products = [_probe(layer) for layer in layers]
        if not any(map(_dense.obstacle, layers, products)):
            return _mlp.apply(block, call, [product["kernel"] for product in products])
    return original(**call)


def _probe(layer: Any) -> dict[str, Any]:
    """The arguments that a layer without a bias gives its product, which is not computed.

    So it is still MaxText that fetches, casts and gathers the weight, and routes its gradient.
    """
    with _holding(_is_probing, True):
        arguments: dict[str, Any] = layer(jnp.zeros(layer.in_features_shape, layer.dtype))
    return arguments


def _multiply_tied(original: _Function, call: dict[str, Any]) -> Any:
    if (heads := _heads.get()) is None:
        return original(**call)
    heads.append(_loss.tied_operands(call))
    return jnp.zeros(())


def _tiled_loss(original: _Function, call: dict[str, Any]) -> Any:
    """A loss that is not fused needs no warning: its product still comes to `_multiply`."""
    if _active.quantization and _loss.fits(call):
        heads: list[_Head] = []
        with _holding(_heads, heads):
            call["model"].logits_from_hidden_states_for_vocab_tiling(
                call["hidden_states"], deterministic=True, model_mode="train"
            )
        (head,) = heads
        if head is not None:
            return _loss.total(call, *head)
    return original(**call)


def _minimal_policy(original: _Function, call: dict[str, Any]) -> Any:
    """Also keeps the casts that a recipe's `save_col` names."""
    if _active.quantization != FP4:
        return original(**call)
    policies = jax.checkpoint_policies
    casts = policies.save_only_these_names("mxfp4_act_col", "mxfp4_wt_col")
    return policies.save_from_both_policies(original(**call), casts)
