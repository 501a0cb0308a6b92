"""The HIP driver as JAX sees it."""

import jax
import numpy as np
import pytest

from jax_aiter import target
from jax_aiter._binding import settings
from jax_aiter.activation import silu_and_mul
from jax_aiter.cli import main
from jax_aiter.doctor import compare
from jax_aiter.target import Target
from simulator import standin

pytestmark = pytest.mark.simulator

X = np.float32([40, 50, 2, 3])


@pytest.fixture
def on_a_fresh_gfx950():
    standin.hip().sim_set_xla_device(len(standin.DEVICES) - 1)
    with target.use(Target("rocm", 950)):
        yield


@pytest.mark.usefixtures("on_a_fresh_gfx950")
def test_a_hip_error_becomes_an_exception_and_the_next_call_works():
    call = jax.jit(lambda x: silu_and_mul(x))
    for function, doing in [
        (b"hipModuleLoadData", "loading"),
        (b"hipModuleLaunchKernel", "launching"),
    ]:
        standin.hip().sim_fail_next(function, 2)
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"HIP error 2 while {doing} .*memory"):
            call(X).block_until_ready()
    np.testing.assert_array_equal(call(X), [80, 150])


def test_a_program_for_one_chip_is_refused_on_the_other():
    standin.use_device_for(Target("rocm", 942))
    with target.use(Target("rocm", 950)):
        call = jax.jit(lambda x: silu_and_mul(x))
        with pytest.raises(Exception, match="planned for gfx950, but device 0 is a gfx942"):
            call(X).block_until_ready()


def test_the_doctor_finds_each_simulated_chip_healthy(capsys, monkeypatch):
    # The chips share each trial, and so plain JAX's answers, which are slow to compile.
    trials, new_trial = {}, compare.Trial
    monkeypatch.setattr(
        compare,
        "Trial",
        lambda check, *rest: trials.setdefault(check.name, new_trial(check, *rest)),
    )
    for arch in settings.AMD_ARCHES:
        standin.use_device_for(Target("rocm", arch))
        with target.use(Target("rocm", arch)):
            status = main(["doctor", "--json"])
        _, text = capsys.readouterr()
        assert status == 0, f"gfx{arch}: {text}"
