"""The package as a user gets it: installed in a new environment, far from this checkout."""

import json
import os
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import jax_aiter

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[2]
UV = os.environ.get("UV", "uv")


@pytest.fixture
def run(tmp_path):
    """Runs a command beside a new environment, with nothing that points to the checkout."""
    hidden = ("PYTHONPATH", "JAX_AITER_LIBRARY")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment["VIRTUAL_ENV"] = str(tmp_path / "venv")

    def run(*command, status=0):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout if status == 0 else done.stderr

    run(UV, "venv", "--python", sys.executable, "venv")
    return run


def assert_trains(run):
    report = json.loads(run("venv/bin/jax-aiter", "train", "--steps", "20", "--json"))
    assert report["losses"][-1] < report["losses"][0] - 1
    assert "xla" not in report["kernels"]


def assert_built_for(run, platforms):
    report = json.loads(run("venv/bin/jax-aiter", "doctor", "silu", "--json"))
    assert (report["ok"], report["built_for"]) == (True, platforms)


def test_the_wheel(run, tmp_path):
    # It is built from the source distribution, which shows that the latter lacks nothing.
    run("make", "-C", CHECKOUT, "wheel", f"DIST={tmp_path}")
    name = f"jax_aiter-{jax_aiter.__version__}"
    assert (tmp_path / f"{name}.tar.gz").is_file()
    wheel = tmp_path / f"{name}-py3-none-manylinux_2_28_{platform.machine()}.whl"
    assert wheel.stat().st_size < 30e6
    with zipfile.ZipFile(wheel) as archive:
        assert {"jax_aiter/libjax_aiter.so", "jax_aiter/py.typed"} <= set(archive.namelist())
        assert not any("amdhip" in name for name in archive.namelist())

    run(UV, "pip", "install", wheel)
    operator = "from jax.numpy import ones; from jax_aiter.rmsnorm import rms_norm"
    run("venv/bin/python", "-c", f"{operator}; assert rms_norm(ones(4), ones(4)).all()")
    assert_built_for(run, ["cpu", "cuda", "rocm"])
    assert run("venv/bin/jax-aiter-fetch-mha").count("code objects match") == 2
    assert "jax-aiter[recipe]" in run("venv/bin/python", "-m", "jax_aiter", "train", status=2)
    run("env", f"PIP={UV} pip", CHECKOUT / "containers/install.sh", "cpu", wheel)
    assert_trains(run)


def test_the_last_commit_from_a_git_url_without_nvcc(run):
    source = f"jax-aiter[recipe] @ git+{CHECKOUT.as_uri()}"
    settings = ("JA_NVCC=/no-such-nvcc", "CMAKE_C_FLAGS_RELEASE=-O1")  # -O1 compiles sooner
    run(UV, "pip", "install", source, *(f"-Ccmake.define.{x}" for x in settings))
    assert_built_for(run, ["cpu", "rocm"])
    assert_trains(run)
