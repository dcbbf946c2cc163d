import os
import random
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from fairveil.runner.environment import configure_process

configure_process()  # before Ray or MLflow is imported

from tests.support.markers import HAS_GPU  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
STATE_DIRECTORY = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = STATE_DIRECTORY.name
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # a mirror may set one that overflows epoll's
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


@pytest.fixture(autouse=True)
def seed_privacy_noise(monkeypatch):
    """Give each test the same sequence of noise keys, so that no assertion fails by chance."""
    monkeypatch.setattr(
        "fairveil.models.privacy.mechanisms.token_bytes", random.Random(0).randbytes
    )


@pytest.fixture(scope="session")
def keys():
    from fairveil.models.ckks.secret_key import generate_keys

    return generate_keys()


def pytest_unconfigure():
    STATE_DIRECTORY.cleanup()
