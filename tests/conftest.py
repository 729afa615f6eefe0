import gc
import os
import runpy
import shutil
import sys
import types
from pathlib import Path

ROOT = Path(__file__).parents[1]
OFFLINE = ROOT / "tests" / "offline"
runpy.run_path(str(OFFLINE / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [OFFLINE, ROOT]))
os.environ["no_proxy"] = "*"
os.environ["OMP_NUM_THREADS"] = "1"  # The tests already use every core.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Compiled code is shared by all tests, their child processes, and later runs of the suite.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".jax_cache"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# The models are tiny, so nearly all the time goes into compiling them.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0 "
    "--xla_gpu_deterministic_ops=true"
)

# Keeps TensorBoard's reader from importing TensorFlow.
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")

import jax  # noqa: E402
import published  # noqa: E402
import pytest  # noqa: E402
import tiny  # noqa: E402

from cssl_jax import main  # noqa: E402
from cssl_jax.ops import parallel  # noqa: E402
from cssl_jax.system import accelerators  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--one-case-each", action="store_true", help="the first of each test's cases")


@pytest.hookimpl(trylast=True)  # After -m has chosen.
def pytest_collection_modifyitems(config, items):
    """All cases stay where they hold us to the authors' code, or to an earlier release."""
    if config.getoption("--one-case-each"):
        whole, first = ("test_reference", "test_earlier_runs", "test_api"), {}
        for item in items:
            first.setdefault(item.nodeid if item.path.stem in whole else item.function, item)
        config.hook.pytest_deselected(items=[item for item in items if item not in first.values()])
        items[:] = first.values()


def pytest_collection_finish():
    gc.freeze()  # Or each collection would walk all that the imports have made.


@pytest.fixture(scope="session", autouse=True)
def _own_directories_and_one_device(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(base / "cache"))
        patch.setenv("TFDS_DATA_DIR", str(base / "tfds"))
        patch.setattr(parallel, "devices", lambda: jax.local_devices()[:1])
        if jax.default_backend() != "cpu":  # The tolerances are float32's.
            patch.setattr(accelerators, "has_bfloat16", lambda: False)
        yield


@pytest.fixture(autouse=True)
def _release_compiled_code():
    """Each compiled kernel takes memory maps, and Linux aborts a process at 65,530 of them."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def use_devices(monkeypatch):
    def use(count):
        if jax.local_device_count() < count:
            pytest.skip(f"needs {count} devices")
        monkeypatch.setattr(parallel, "devices", lambda: jax.local_devices()[:count])

    return use


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def command(capsys):
    """Runs the command, checks its status, and returns all that it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main.main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert found == status, output.err
        return output.err + output.out

    return run


@pytest.fixture
def refused(command):
    """Runs a command that must end in a short error, and returns that."""

    def run(*arguments):
        message = command(*arguments, status=2)
        message = message[message.index("Error: ") :]
        assert len(message.splitlines()) <= 5, message
        return message

    return run


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A hub on this machine, which Hugging Face's client asks."""
    with published.Hub(tmp_path, monkeypatch) as hub:
        yield hub
        hub.shutdown()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return tiny.write_folders(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def _finished(photos, tmp_path_factory, _own_directories_and_one_device):
    workdir = tmp_path_factory.mktemp("finished") / "run"
    assert main.main(tiny.flags(photos, workdir)) == 0
    return workdir


@pytest.fixture
def finished(_finished, tmp_path):
    """A copy of a whole run of `tiny.flags` on `photos`."""
    return shutil.copytree(_finished, tmp_path / "finished")
