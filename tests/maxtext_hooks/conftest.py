"""The real MaxText is imported by fixtures, so collection does not need it."""

import importlib
import sys
import types

import pytest

from jax_aiter import maxtext
from support.quick import quick_compiles  # noqa: F401

NETWORK_EVENTS = {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"}


@pytest.fixture(scope="module")
def mt(tmp_path_factory):
    """MaxText's modules, cut off from the cloud. Python's sockets refuse, and fail the tests."""
    attempts, is_guarding = [], True

    def guard(event, arguments):
        if is_guarding and event in NETWORK_EVENTS:
            attempts.append((event, arguments))
            raise OSError("these tests use no network")

    def reraise(error):
        raise error

    sys.addaudithook(guard)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DECOUPLE_GCLOUD", "TRUE")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.delenv("AITER_FP4_ATTN", raising=False)
        patch.chdir(tmp_path_factory.mktemp("maxtext"))
        names = "configs.pyconfig", "layers.attention_op", "layers.linears", "layers.nnx_decoders"
        modules = {x.split(".")[1]: importlib.import_module(f"maxtext.{x}") for x in names}
        # MaxText's own handler writes to /dev/termination-log.
        patch.setattr(modules["pyconfig"], "_handle_config_exception", reraise)
        yield types.SimpleNamespace(**modules, nnx=importlib.import_module("flax.nnx"))
    is_guarding = False
    assert not attempts


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    maxtext.disable()
