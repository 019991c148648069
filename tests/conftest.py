"""Keeps every test, and every process that a test starts, on loopback and on one thread."""

import math
import os
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.pages", "support.servers"]

for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "RAY_JOB_CONFIG_JSON_ENV_VAR"):
    os.environ.pop(name, None)
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture(scope="session", autouse=True)
def private_home():
    """Keeps Ray's token out of the real home. The file stops `ray start` from asking which cloud it is on."""
    with tempfile.TemporaryDirectory(prefix="lb-home-") as home, pytest.MonkeyPatch.context() as patch:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", home)
        patch.delenv("XDG_CACHE_HOME", raising=False)
        yield Path(home)


@pytest.fixture(scope="session", autouse=True)
def free_pauses():
    """On a busy machine a pause could seem costly, and `promote` would then decide otherwise."""
    from latebloom.search import pause_meter  # only now, after the environment above is set

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pause_meter, "_FLOOR_SECONDS", math.inf)
        yield


@pytest.fixture(autouse=True)
def no_modules_left(tmp_path_factory):
    """A `loop.py` that one test has imported would change how the next one's is loaded."""
    from latebloom.worker.recorded_code import users_modules

    before = set(sys.modules)
    yield
    for name, path in users_modules(sys.modules.keys() - before).items():
        if path.is_relative_to(tmp_path_factory.getbasetemp()):
            del sys.modules[name]


def pytest_addoption(parser):
    parser.addoption("--accelerator", choices=["cuda", "cpu"], default="cuda", help="for the tests marked cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "timeout: pytest-timeout's, which `make test-gpu` does without")


@pytest.fixture(scope="session")
def accelerator(request):
    """The device of a test marked `cuda`. One that takes it from here can also be tried without a GPU."""
    return request.config.getoption("--accelerator")


def pytest_collection_modifyitems(config, items):
    needing = [item for item in items if item.get_closest_marker("cuda")]
    if config.getoption("--accelerator") == "cpu":
        needing = [item for item in needing if "accelerator" not in item.fixturenames]
    elif needing:
        import torch

        if torch.cuda.is_available():
            return
    for item in needing:
        item.add_marker(pytest.mark.skip(reason="needs a GPU"))
