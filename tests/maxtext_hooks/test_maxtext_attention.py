"""The hook in MaxText's `AttentionOp`."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_aiter import maxtext, target
from support.maxtext_parts import attend

pytestmark = [pytest.mark.maxtext, pytest.mark.usefixtures("quick_compiles")]


@pytest.mark.parametrize(
    "case",
    [
        {"kind": "global"},
        {"kind": "full"},
        {"kind": "mla"},
        {"kind": "local_sliding", "options": {"sliding_window_size": 5}},
        {"options": {"attn_logits_soft_cap": 2.0}, "has_sinks": True},
    ],
    ids=["global", "full", "mla", "sliding", "cap-and-sinks"],
)
def test_attention_equals_maxtexts_own_in_float32(mt, case):
    expected, _ = attend(mt, dtype=jnp.float32, attention="dot_product", **case)
    maxtext.enable()
    results, operators = attend(mt, attention="aiter_flash", **case)
    assert {"attention", "attention_backward"} <= operators
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, reference, atol=2**-6 * np.abs(reference).max())


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"kind": "chunk", "options": {"chunk_attn_window_size": 8}}, "attention_type=chunk"),
        ({"dtype": jnp.float32}, "float32 queries"),
    ],
    ids=["chunk", "float32"],
)
def test_other_attention_goes_to_maxtext(mt, monkeypatch, case, reason):
    expected, _ = attend(mt, attention="dot_product", **case)
    maxtext.enable()
    with pytest.raises(target.FallbackError, match=reason):
        attend(mt, attention="aiter_flash", **case)
    monkeypatch.delenv("JAX_AITER_STRICT")
    with pytest.warns(target.FallbackWarning, match=reason):
        results, operators = attend(mt, attention="aiter_flash", **case)
    assert not operators
    np.testing.assert_equal(results, expected)
