"""Turning the hooks on and off."""

import runpy
import sys
import types

import jax
import numpy as np
import pytest

from jax_aiter import maxtext
from jax_aiter.maxtext._selection import Selection
from support.maxtext_parts import FP4, FP8, MLP, arguments, attend, dense, with_gradients

pytestmark = [pytest.mark.maxtext, pytest.mark.usefixtures("quick_compiles")]


def test_attention_rolls_back_alone_and_settings_may_be_in_a_file(mt, tmp_path):
    file = tmp_path / "ours.yml"
    file.write_text("base_config: base.yml\nattention: aiter_flash\nquantization: aiter_bf16\n")
    maxtext.enable()
    mt.pyconfig.initialize(["", str(file), *arguments()])
    assert with_gradients(*dense(mt, MLP))[1] == {"gemm"}
    settings = {"attention": "aiter_flash", "quantization": "aiter_bf16", "aiter_attention": False}
    assert not attend(mt, **settings)[1]
    assert with_gradients(*dense(mt, MLP))[1] == {"gemm"}


def test_disable_undoes_enable_even_for_a_compiled_function(mt):
    apply, x, w = dense(mt, MLP)
    compiled, own_call = jax.jit(apply), mt.linears.DenseGeneral.__call__
    own = compiled(x, w)
    maxtext.enable(**FP8)
    maxtext.enable(**FP4)
    assert not np.array_equal(compiled(x, w), own)
    maxtext.disable()
    np.testing.assert_array_equal(compiled(x, w), own)
    assert mt.linears.DenseGeneral.__call__ is own_call
    with pytest.raises(ValueError, match="aiter_fp4"):
        mt.pyconfig.initialize(["", *arguments(**FP4)])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantization": "aiter_fp6"}, "aiter_bf16, aiter_fp8, aiter_fp4; not 'aiter_fp6'"),
        ({"attention": "aiter"}, "aiter_flash; not 'aiter'"),
        ({"aiter_attention": "maybe"}, "true or false, not 'maybe'"),
        ({"quantization": "int8"}, "quantization=int8 .* clashes"),
    ],
)
def test_bad_settings_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        Selection(**FP4).configured(keys)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (types.SimpleNamespace(__version__="9.9"), "MaxText 9.9 is installed, but the hooks fit"),
        (None, "MaxText is not installed"),
    ],
)
def test_an_unknown_or_missing_maxtext_is_refused(monkeypatch, module, message):
    monkeypatch.setitem(sys.modules, "maxtext", module)
    with pytest.raises(ImportError, match=message):
        maxtext.enable()
    with pytest.raises(SystemExit, match=f"{message}.*pip install maxtext=={maxtext.VERSIONS[-1]}"):
        runpy.run_module("jax_aiter.maxtext", run_name="__main__")
