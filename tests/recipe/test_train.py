import importlib.util
import math
import statistics
from pathlib import Path

import numpy as np
import pytest

from jax_aiter import target
from jax_aiter.recipe import checkpoint, memory, text

QUICK = ("train", "--json", "--layers", 1, "--batch", 2, "--seq-len", 16)


def test_it_learns_a_text_and_goes_on_from_what_it_saved(cli):
    line = "to be or not, señor\n"
    Path("text").write_text(line * 50, encoding="utf-16", newline="\r\n")
    common = (*QUICK, "--text", "text", "--save", "model")
    with target.record() as choices:
        first = cli(*common, "--steps", 150, "--lr", 3e-3, "--plot", "loss.png").json()
    assert len(first["losses"]) == 150
    assert first["losses"][0] == pytest.approx(math.log(256), abs=0.3)
    assert line * 2 in first["sample"]
    assert first["tokens_per_second"] > 0
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")
    operators = {kernel.split("_")[0] for kernel in first["kernels"]}
    assert operators == {"attention", "gemm", "rms", "rope"}
    assert "gemm_cross_entropy" in {choice.operator for choice in choices}  # named for its GEMM

    second = cli(*common, "--model", "model", "--steps", 1, "--remat").json()
    assert second["losses"][0] < 0.5


@pytest.mark.parametrize(
    "length", [("--steps", 60), pytest.param((), marks=pytest.mark.slow)], ids=["short", "demo"]
)
def test_the_loss_follows_plain_jax_within_3_percent(cli, length):
    ours, xla = (cli("train", "--json", "--kernels", k, *length).json() for k in ("aiter", "xla"))
    assert xla["kernels"] == ["xla"]
    np.testing.assert_allclose(ours["losses"], xla["losses"], rtol=0.03)
    assert statistics.mean(ours["losses"][-10:]) < (3.5 if length else 1.6)


def test_packing_hides_from_a_document_what_came_before_it(cli):
    # Only the document before it tells which letter follows a dash.
    Path("text").write_text("-a\n\n-b\n\n" * 50)
    common = (*QUICK, "--text", "text", "--steps", 150, "--lr", 3e-3, "--batch", 8)
    packed, running = cli(*common).json(), cli(*common, "--no-pack").json()
    assert (packed["documents"], running["documents"]) == (100, 1)
    guessing = math.log(2) / 3  # one of a document's three labels
    assert statistics.mean(packed["losses"][-20:]) == pytest.approx(guessing, rel=0.15)
    assert statistics.mean(running["losses"][-20:]) < guessing / 2


def test_documents_of_one_token_are_refused(cli, monkeypatch):
    monkeypatch.setattr(text.Tokenizer, "encode", lambda self, document: np.int32([0]))
    assert "try --no-pack" in cli(*QUICK).refusal()


def test_the_seed_decides_the_run(cli):
    a, b, c = (cli(*QUICK, "--steps", 3, "--seed", seed).json() for seed in (1, 1, 2))
    assert (a["losses"], a["sample"]) == (b["losses"], b["sample"])
    assert a["losses"] != c["losses"]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("steps", [1, 1000])
def test_a_run_that_diverges_stops_and_saves_nothing(cli, steps):
    outcome = cli(*QUICK, "--lr", 1e39, "--steps", steps, "--save", "model")
    assert len(outcome.json(status=1)["losses"]) < 10
    assert "lower --lr" in outcome.err.splitlines()[-1]
    assert not Path("model").exists()


def test_a_folder_that_fills_during_the_run_is_kept_and_so_is_the_model(cli, monkeypatch):
    Path("model").mkdir()
    monkeypatch.setattr(memory, "check_step", lambda step: Path("model/notes").write_text("mine"))
    outcome = cli(*QUICK, "--steps", 1, "--save", "model")
    (spare,) = Path().glob("model.*")
    assert outcome.status == 1
    assert outcome.err.endswith(f"{spare} instead\n")
    assert Path("model/notes").read_text() == "mine"
    assert checkpoint.find(str(spare)).config.layers == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: command"),
        ("train --steps 0", "--steps: '0' is not a whole number"),
        ("train --batch two", "--batch: 'two' is not"),
        ("train --lr nan", "not a positive number"),
        ("train --seed -1", "--seed"),
        ("train --kernels cudnn", "invalid choice"),
        ("train --precision fp4", "invalid choice"),
        ("train --precision fp8 --kernels xla", "set JAX_AITER_KERNELS=xla"),
        ("train --model llama", "llama is not tiny, llama3.1-8b, a folder"),
        ("train --model ./no/such/folder", "is not tiny"),
        ("train --text missing", "cannot read missing: No such file"),
        ("train --text .", "Is a directory"),
        ("train --text short --seq-len 5", "it has 5 tokens, and --seq-len 5 needs 6"),
        ("train --save short", "it is a file"),
        ("train --save short/model", "not a folder that can be written"),
        ("train --save .", "it holds short"),
        ("train --plot loss.txt", "must end in"),
        ("train --plot nowhere/loss.png", "no folder nowhere"),
        ("train --model llama3.1-8b --layers 100000", "use fewer --layers"),
        ("train --batch 2147483647", "use a smaller --batch"),
        ("train --text ~no-such-user/text", "cannot read ~no-such-user/text"),
        *((f"train --{x} {'x' * 300}.png", "too long") for x in ("model", "text", "save", "plot")),
        ("bench gemm conv", "'conv' is not one of gemm"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    Path("short").write_text("short")
    assert message in cli(*arguments.split()).refusal()


@pytest.mark.parametrize("command", ["train", "bench"])
def test_a_bad_variable_gets_one_line(cli, monkeypatch, command):
    monkeypatch.setenv("JAX_AITER_KERNELS", "fastest")
    assert "JAX_AITER_KERNELS must be one of" in cli(command).refusal()


def test_a_step_that_does_not_fit_is_refused_before_it_runs(cli, monkeypatch):
    monkeypatch.setattr(memory, "_capacity", lambda: 2**24)
    assert "try --remat" in cli(*QUICK, "--batch", 1000).refusal()


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "optax")
    assert "optax not found: pip install 'jax-aiter[recipe]'" in cli("train").refusal()
