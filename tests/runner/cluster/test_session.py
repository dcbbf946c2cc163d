from unittest.mock import patch

import psutil
import pytest
import ray
from ray._private import node

from fairveil.runner.cluster.session import RaySession

pytestmark = pytest.mark.ray


def list_control_processes(directory):
    running = (c for c in psutil.Process().children() if c.status() != psutil.STATUS_ZOMBIE)
    return [c for c in running if c.name() == "gcs_server" and str(directory) in str(c.cmdline())]


def test_failed_start_is_retried_and_leaves_no_process():
    wait_for_port, errors = node.wait_for_persisted_port, [RuntimeError("Timed out")]

    def fail_once(*arguments, **options):
        port = wait_for_port(*arguments, **options)
        if errors:
            raise errors.pop()
        return port

    with patch.object(node, "wait_for_persisted_port", fail_once), RaySession() as session:
        directory = session.start()
        assert not errors
        assert ray.get(ray.put(7)) == 7
        assert len(list_control_processes(directory)) == 1


def test_last_failure_is_reported():
    with (
        patch.object(ray, "init", side_effect=RuntimeError("Timed out")),
        RaySession() as session,
        pytest.raises(OSError, match=r"Ray did not start.*Timed out"),
    ):
        session.start()
