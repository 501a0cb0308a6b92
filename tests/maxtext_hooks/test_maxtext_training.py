"""MaxText's own trainer, on our kernels and without them."""

import json
import runpy
import sys

import numpy as np
import pytest

from jax_aiter import target
from support.maxtext_parts import LLAMA, MLP_KERNELS, TILED, arguments, of_loss

pytestmark = [pytest.mark.maxtext, pytest.mark.usefixtures("quick_compiles")]

BF16_KERNELS = {"gemm", "attention", "attention_backward"}


def train(folder, **settings):
    """The losses of `python -m jax_aiter.maxtext`, and the operators whose kernels it ran."""
    metrics = folder / "metrics.json"
    with pytest.MonkeyPatch.context() as patch, target.record() as kernels:
        command = arguments(base_output_directory=folder, metrics_file=metrics, **settings)
        patch.setattr(sys, "argv", ["", *command])
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("jax_aiter.maxtext", run_name="__main__")
    assert not ended.value.code
    assert all(choice.family == "cpu" for choice in kernels)
    losses = [json.loads(line)["learning/loss"] for line in metrics.read_text().splitlines()]
    print(settings, np.round(losses, 4).tolist())
    return np.array(losses), {choice.operator for choice in kernels}


@pytest.fixture(scope="module")
def own_losses(mt, tmp_path_factory):
    losses, operators = train(tmp_path_factory.mktemp("own"), attention="dot_product")
    assert not operators
    assert len(losses) == LLAMA["steps"]
    assert losses[-1] < losses[0] / 2
    return losses


def test_bf16_training_follows_maxtexts_own(own_losses, tmp_path):
    losses, operators = train(tmp_path, attention="aiter_flash", quantization="aiter_bf16")
    assert operators == BF16_KERNELS | MLP_KERNELS
    np.testing.assert_allclose(losses, own_losses, rtol=0.01)


@pytest.mark.parametrize(
    ("settings", "cast", "lag"),
    [
        ({"quantization": "aiter_fp4", "remat_policy": "minimal_with_context"}, "cast_mxfp4", 0.1),
        ({"quantization": "aiter_fp8", "shard_mode": "explicit"} | TILED, "cast_fp8", 0.02),
    ],
    ids=["fp4", "fp8-explicit-tiled"],
)
def test_quantised_training_follows_maxtexts_own(own_losses, tmp_path, settings, cast, lag):
    """The model learns one batch by heart, so the lag is a share of the whole fall in the loss."""
    losses, operators = train(tmp_path, attention="aiter_flash", **settings)
    if "num_vocab_tiling" in settings:
        assert of_loss(operators)
        operators -= {*of_loss(operators), "gemm_batched"}
    assert operators == {*BF16_KERNELS, cast, "gemm_scaled"}
    np.testing.assert_allclose(losses, own_losses, atol=lag * np.ptp(own_losses), rtol=0)
