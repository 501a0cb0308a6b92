"""Model folders that are cut short, oversized or at odds with themselves."""

import contextlib
import json
import os
import shutil
import struct
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_aiter.recipe import InputError, checkpoint, hf_config, llama, memory, text

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY = jax.random.key(0)
ONES = np.ones(128, np.float32)
INDEX = "model.safetensors.index.json"
COMMANDS = (("train", "--steps", 1), ("generate", "--prompt", "to be"))


def edit(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


@pytest.fixture
def refusals(cli, saved):
    """What each command says of the folder. Neither may change it."""

    def run():
        before = {path: path.lstat().st_mtime_ns for path in saved.iterdir()}
        lines = [cli(*command, "--model", saved).refusal() for command in COMMANDS]
        assert {path: path.lstat().st_mtime_ns for path in saved.iterdir()} == before
        assert all(len(line) < 700 and line.isprintable() for line in lines)
        return lines

    return run


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen2"}, "model_type = 'qwen2'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_size": "128"}, "positive hidden_size"),
        ({"num_key_value_heads": 3}, "2 heads for 3"),
        ({"head_dim": 512}, "head_dim is 512"),
        ({"num_hidden_layers": 10**6}, "the limit is 1024"),
        ({"tie_word_embeddings": "false"}, "needs true or false"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs from"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 100}, r"gate_proj.weight is \[384, 128\]"),
    ],
)
def test_a_config_that_is_not_implemented_is_refused(saved, change, message):
    edit(saved / "config.json", change)
    with pytest.raises(InputError, match=message):
        checkpoint.find(str(saved)).params(KEY)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.0.self_attn.q_proj.bias", ONES, "hold .*q_proj.bias"),
        pytest.param(f"model.layers.{'9' * 5000}.x", ONES, "hold model.layers.99", id="long"),
        ("model.norm.weight", ONES.astype(np.int8), "is I8"),
        ("model.norm.weight", ONES * np.nan, "model.norm.weight holds values that are not finite"),
        ("model.norm.weight", ONES * 3.4e38, "not finite"),  # once it is rounded to bf16
    ],
)
def test_a_tensor_that_cannot_be_used_is_refused(saved, name, tensor, message):
    path = saved / "model.safetensors"
    save_file(load_file(path) | {name: tensor}, path)
    with pytest.raises(InputError, match=message):
        checkpoint.find(str(saved)).params(KEY)


def test_a_copy_of_tied_embeddings_is_harmless(saved):
    path = saved / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}, path)
    edit(saved / "config.json", {"tie_word_embeddings": True})
    assert checkpoint.find(str(saved)).params(KEY).head is None


WILD = (0, -1, 1, 2**24, 2**63, 10**400, 1e-300, 1e300, np.inf, np.nan, True, "", "1", [1], {"": 1})
YARN = {"rope_type": "yarn", "factor": 4, "beta_fast": 32, "beta_slow": 1, "attention_factor": 1}


@pytest.mark.parametrize(
    "scaling", [None, llama.LLAMA_3_1_8B.rope_scaling, YARN], ids=["top", "llama3", "yarn"]
)
def test_any_value_of_any_setting_is_refused_or_gives_a_model(scaling):
    document = hf_config.to_document(llama.TINY, {})
    accepted = set()
    for key in scaling or document:
        for value in WILD:
            change = {"rope_scaling": scaling | {key: value}} if scaling else {key: value}
            with contextlib.suppress(InputError):
                config = hf_config.to_config(document | change)
                accepted.add(repr(config))
                assert llama.parameter_count(config) > 0
                assert np.isfinite(config.norm_epsilon)
                assert np.isfinite(config.rotary(4)).all(), change
    assert len(accepted) > 3


def replaced_by(make):
    def replace(path):
        path.unlink()
        make(path)

    return replace


DAMAGES = {
    "missing": os.remove,
    "empty": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, 100),
    "two bytes short": lambda path: os.truncate(path, path.stat().st_size - 2),
    "a terabyte": lambda path: os.truncate(path, 2**40),  # a hole, which takes no space
    "nested": lambda path: path.write_text('{"a":' * 100_000 + "1" + "}" * 100_000),
    "a list": lambda path: path.write_text("[]"),
    "a folder": replaced_by(os.mkdir),
    "a pipe": replaced_by(os.mkfifo),
    "endless": replaced_by(lambda path: path.symlink_to("/dev/zero")),
    "a loop": replaced_by(lambda path: path.symlink_to(path)),
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_named(refusals, saved, name, damage):
    DAMAGES[damage](saved / name)
    assert all(name in line for line in refusals())


@pytest.mark.parametrize(
    ("claimed", "entry"),
    [
        (2**63, {}),
        (None, {"dtype": "F32", "shape": [2**40, 2**40], "data_offsets": [0, 4]}),
        (None, {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}),
    ],
)
def test_a_header_that_promises_too_much(refusals, saved, claimed, entry):
    header = json.dumps({"model.norm.weight": entry}).encode()
    content = struct.pack("<Q", claimed or len(header)) + header + bytes(4)
    (saved / "model.safetensors").write_bytes(content)
    assert all("cannot read" in line for line in refusals())


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        (None, "needs a weight_map"),
        ({}, "needs a weight_map"),
        (["one"], "needs a weight_map"),
        ({"a": 1}, "names 1"),
        ({"a": "../model/one"}, "no file of its own folder"),
        ({"a": "*"}, "no file of its own folder"),
        ({"a": "one", "b": "three"}, "has no three"),
        ({"a": "one", "b": "two"}, "is in two, and in another file too"),
    ],
)
def test_an_index_at_odds_with_its_shards(refusals, saved, weight_map, message):
    (saved / "model.safetensors").rename(saved / "one")
    save_file({"model.norm.weight": ONES}, saved / "two")
    (saved / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert all(message in line for line in refusals())


BYTES = json.loads(text.byte_tokenizer_json())["model"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": BYTES | {"vocab": {"a": 0}, "unk_token": "?"}}, "tokenizer.json"),
        ({"model": BYTES | {"vocab": BYTES["vocab"] | {"t": 256}}}, "beyond the model's 256"),
        ({"model": BYTES | {"vocab": {"t": 2**32 - 1}}}, "has a token 4294967295"),
        ({"added_tokens": [{"id": 2**31, "content": "to"}]}, "has a token 2147483648"),
    ],
)
def test_a_tokenizer_that_does_not_fit(refusals, saved, change, message):
    edit(saved / "tokenizer.json", change)
    assert all(message in line for line in refusals())


def test_a_message_quotes_little_of_a_file_and_no_control_character(refusals, saved):
    save_file(load_file(saved / "model.safetensors") | {"\x1b[2J" * 10**5: ONES}, saved / "new")
    (saved / "new").replace(saved / "model.safetensors")
    assert all(line.endswith("which a plain Llama does not have") for line in refusals())


def test_a_text_that_memory_cannot_hold(tmp_path, monkeypatch):
    (tmp_path / "text").write_text("so long " * 2**17)
    assert len(text.read_text(tmp_path / "text")) == 2**20
    monkeypatch.setattr(memory, "host_capacity", lambda: 2**23)
    with pytest.raises(InputError, match="is too large"):
        text.read_text(tmp_path / "text")


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.host_capacity() > 2**20
    (tmp_path / "memory.max").write_text(f"{2**20}\n")
    assert memory.host_capacity() == 2**20


CAPPED = """
import contextlib, io, json, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
from jax_aiter.cli import main
for arguments in json.loads(sys.argv[1]):
    start = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = main(arguments)
    print(json.dumps([status, said.getvalue(), time.process_time() - start]))
"""


def test_each_limit_is_refused_quickly_under_a_cap_on_memory(saved, tmp_path):
    def folder(name, change, large=None):
        copy = shutil.copytree(saved, tmp_path / name)
        edit(copy / "config.json", change)
        if large:
            os.truncate(copy / large, 2**28 + 1)
        return copy

    no_room = "and the device has 8.0;"
    folders = {
        folder("large", {"hidden_size": 2**23}): no_room,
        folder("deep", {"num_hidden_layers": 1025}): "the limit is 1024",
        folder("wide", {"intermediate_size": 2**24 + 1}): "the limit is",
        folder("heads", {"head_dim": 258}): "head_dim is 258",
        folder("config", {}, "config.json"): "config.json has 256 MiB",
        folder("tokenizer", {}, "tokenizer.json"): "tokenizer.json has 256 MiB",
    }
    runs = {(*x, "--model", path): message for path, message in folders.items() for x in COMMANDS}
    runs |= {
        ("train", "--model", folder("trained", {"hidden_size": 2**19})): no_room,
        ("train", "--text", "/dev/stdin"): "is too large",
        ("train", "--batch", 2**31 - 1): "use a smaller --batch",
        ("train", "--seq-len", 2**31 - 1): "is too short",
        ("train", "--model", "llama3.1-8b"): "use fewer --layers",
        ("generate", "--prompt", "to be", "--model", "llama3.1-8b"): no_room,
    }
    command = [sys.executable, "-c", CAPPED, json.dumps([[*map(str, x)] for x in runs])]
    with subprocess.Popen("yes", stdout=subprocess.PIPE) as endless:
        lines = subprocess.check_output(command, stdin=endless.stdout, text=True).splitlines()
    for (arguments, message), line in zip(runs.items(), lines, strict=True):
        status, said, seconds = json.loads(line)
        assert (status, message in said, seconds < 30) == (2, True, True), (arguments, line)
