"""Refusing a run that cannot fit, before the allocator or the kernel's OOM killer does."""

import contextlib
import os
import resource
from pathlib import Path

import jax

from jax_aiter.recipe import InputError
from jax_aiter.recipe.llama import Config, parameter_count

_BYTES_PER_PARAMETER = 12  # an f32 weight and Adam's two moments
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_capacity() -> int:
    """The machine's memory, or less in a container or under `ulimit -v`."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, ValueError):  # it is "max" where there is none
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    return min(limits)


def _capacity() -> int:
    statistics = jax.local_devices()[0].memory_stats() or {}
    return int(statistics.get("bytes_limit") or host_capacity())


def peak() -> int | None:
    """The most bytes that the first device has had in use. A CPU does not count them."""
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def _require(size: int, what: str, remedy: str) -> None:
    if size > (capacity := _capacity()):
        raise InputError(
            f"{what} {size / 2**30:.1f} GiB, and the device has {capacity / 2**30:.1f}; {remedy}"
        )


def check_model(config: Config, shards: int = 1) -> None:
    """A lower bound that is known at once."""
    size = _BYTES_PER_PARAMETER * parameter_count(config) // shards
    if jax.default_backend() == "cpu":  # whose devices share one memory
        size *= min(shards, jax.local_device_count())
    what = f"{config.layers} layers and their optimiser need"
    _require(size, what, "use fewer --layers, or more devices along fsdp in --mesh")


def check_generation(config: Config, cached_tokens: int, cache_item_bytes: int) -> None:
    """A lower bound: the weights in bf16, and the keys and values of so many tokens."""
    token_bytes = 2 * config.layers * config.kv_heads * config.head_dim * cache_item_bytes
    size = 2 * parameter_count(config) + cached_tokens * token_bytes
    remedy = "use a smaller model, fewer prompts or --max-tokens, or an 8-bit --kv-dtype"
    _require(size, "the weights and the cache need", remedy)


def check_batch(config: Config, tokens: int, shards: int = 1) -> None:
    """A lower bound, for before the compiler sees such sizes: each layer keeps its bf16 input."""
    size = 2 * config.layers * config.width * tokens // shards
    _require(size, "a step needs over", "use a smaller --batch, --seq-len or --layers")


def check_step(step: jax.stages.Compiled) -> None:
    """The compiler's own figure."""
    if analysis := step.memory_analysis():
        size = analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
        _require(size, "a step needs", "try --remat, or a smaller --batch, --seq-len or --layers")
