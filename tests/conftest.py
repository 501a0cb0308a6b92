"""Sets the machine up for the tests, and chooses among the CPU, GPU and simulator suites."""

import collections
import contextlib
import fcntl
import gc
import os
import random
from pathlib import Path

import pytest

FAMILY_FIXTURES = {"family", "main_family"}

# The oracle's idle threads would spin. Another conftest may import NumPy before any hook runs.
os.environ["OPENBLAS_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the GPU suite, for each GPU family")
    parser.addoption("--simulator", action="store_true", help="the same in the wave simulator")
    parser.addoption("--large", action="store_true", help="simulate main_family's tests too")
    parser.addoption("--one-isa", action="store_true", help="of the CPU's, only the best")
    parser.addoption("--every", type=int, default=1, help="run one in so many of a test's cases")
    parser.addoption("--huge", action="store_true", help="on the CPU too, pass 2^31 elements")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs with --gpu, and only then")
    config.addinivalue_line("markers", "simulator: runs with --simulator, and only then")
    config.addinivalue_line("markers", "huge: needs tens of gigabytes, so --gpu or --huge")

    # Before JAX starts, and inherited by xdist's workers and by subprocesses.
    os.environ["JAX_AITER_STRICT"] = "1"
    for variable in ("JAX_AITER_KERNELS", "JAX_AITER_LOG"):
        os.environ.pop(variable, None)
    if config.getoption("--gpu"):
        os.environ.pop("JAX_PLATFORMS", None)
        # The workers share one GPU. An allocation for each array also shows compute-sanitizer
        # where the array ends.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"

    import jax

    if not config.getoption("--gpu"):
        jax.config.update("jax_num_cpu_devices", 8)
    elif jax.default_backend() != "gpu":
        raise pytest.UsageError("--gpu was given, but JAX finds no GPU")
    if config.getoption("--simulator"):
        from simulator import standin

        standin.install()


def _families(config, fixture):
    from jax_aiter._binding import settings
    from jax_aiter.target import Target
    from support import families

    if config.getoption("--simulator"):
        from simulator import standin

        return standin.FAMILIES
    if not config.getoption("--gpu"):
        every = [families.BEST_CPU, families.PLAIN] if config.option.one_isa else families.CPU
        return every if fixture == "family" else [families.BEST_CPU]
    if settings.amd_chips():
        return [families.Family(x, Target("rocm", family=x)) for x in ("cdna", "portable")]
    return families.GPU


def pytest_generate_tests(metafunc):
    for fixture in FAMILY_FIXTURES.intersection(metafunc.fixturenames):
        metafunc.parametrize(fixture, _families(metafunc.config, fixture), ids=str, indirect=True)


def _sample(items, every):
    """At least one case of each test. They are drawn, since a stride would keep to one family."""
    by_test = collections.defaultdict(list)
    for item in items:
        by_test[item.nodeid.partition("[")[0]].append(item)
    draw = random.Random(0).sample
    return {item for cases in by_test.values() for item in draw(cases, -(-len(cases) // every))}


def pytest_collection_modifyitems(config, items):
    on_gpu, simulated = config.getoption("--gpu"), config.getoption("--simulator")

    def is_wanted(item):
        if item.get_closest_marker("huge"):
            return on_gpu or config.getoption("--huge")
        if item.get_closest_marker("gpu"):
            return on_gpu
        if item.get_closest_marker("simulator"):
            return simulated
        if simulated and not config.getoption("--large"):
            return "family" in item.fixturenames
        return not (on_gpu or simulated) or bool(FAMILY_FIXTURES.intersection(item.fixturenames))

    kept = _sample(filter(is_wanted, items), config.getoption("--every"))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
    if simulated:
        from simulator import standin

        items.sort(key=standin.twin_key)  # so that twins go to one worker, the cdna run first


def pytest_collection_finish(session):
    """Tracing makes so many objects that the collector, as it comes, takes a tenth of the time.
    On a GPU it stays so, because a dead cycle there may hold gigabytes."""
    if not session.config.getoption("--gpu"):
        gc.freeze()
        gc.set_threshold(100_000)


def _select(request):
    with contextlib.ExitStack() as stack:
        if request.config.getoption("--simulator"):
            from simulator import standin

            stack.enter_context(standin.running(request.node, request.param))
        stack.enter_context(request.param.selected())
        yield request.param


@pytest.fixture
def family(request):
    """Runs the test in each family, in each CPU instruction set, and as plain JAX."""
    yield from _select(request)


@pytest.fixture
def main_family(request):
    """The same, but on the CPU only in the best instruction set."""
    yield from _select(request)


@pytest.fixture(autouse=True)
def _take_turns_if_huge(request):
    """Keeps xdist's workers and the C tests from holding several huge arrays at once."""
    if not request.node.get_closest_marker("huge"):
        yield
        return
    with Path("/tmp/jax-aiter-huge-tests.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
