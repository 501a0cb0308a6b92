"""Calls keep none of a GPU's memory. The driver counts for the whole card, so these run alone."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_aiter.recipe import llama, model

pytestmark = [pytest.mark.gpu, pytest.mark.alone]

CALLS = 100_000


def free_bytes():
    free, total, context = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p()
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxPushCurrent_v2(context) == 0
    assert driver.cuCtxSynchronize() == 0
    assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    assert driver.cuCtxPopCurrent_v2(None) == 0
    assert driver.cuDevicePrimaryCtxRelease_v2(0) == 0
    return free.value


def test_the_count_shows_what_is_kept():
    jax.device_put(np.ones(1)).block_until_ready()
    before = free_bytes()
    kept = jax.device_put(np.ones(2**23, np.uint8)).block_until_ready()
    assert before - free_bytes() >= kept.nbytes


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "launches"])
def test_training_steps_leave_the_card_as_it_was(graphs):
    """Each step has all three precisions, and kernels of both families."""
    config, tokens = llama.TINY, jnp.arange(256).reshape(2, 128)
    params = llama.random_params(jax.random.key(0), config)

    def loss(params):
        options = {"rotary": config.rotary(128), "config": config}
        return sum(
            model.loss(params, tokens, tokens, precision=x, **options) for x in model.LINEARS
        )

    def checksum(params):  # one result, since the tests' allocator is slow
        return sum(map(jnp.sum, jax.tree.leaves(jax.grad(loss)(params))))

    flags = {} if graphs else {"xla_gpu_enable_command_buffer": ""}
    step = jax.jit(checksum).lower(params).compile(flags)
    calls = step.as_text().count('custom_call_target="jax_aiter_')

    def free_after(steps):
        for _ in range(steps):
            assert np.isfinite(step(params))
        return free_bytes()

    before = free_after(20)
    assert free_after(-(-CALLS // calls)) >= before
