"""A long fit shows its progress in a terminal or a notebook, and never in a log."""

import io
import sys

import pytest

from fairveil import EncryptedClassifier
from fairveil.core.system import progress
from fairveil.tasks.datasets.synthetic import generate_applicants


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream_type", "modules", "delay", "is_shown"),
    [
        (Terminal, [], 0, True),
        (io.StringIO, ["ipykernel"], 0, True),
        (io.StringIO, [], 0, False),
        (Terminal, [], 60, False),
    ],
)
def test_progress_of_a_fit(monkeypatch, stream_type, modules, delay, is_shown):
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.setattr(sys, "stderr", stream := stream_type())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)  # the notebook's test imports it
    for name in modules:
        monkeypatch.setitem(sys.modules, name, None)
    table = generate_applicants(200)
    EncryptedClassifier(epochs=2, fairness_weight=0).fit(table[["income"]], table["approved"])
    assert [word in stream.getvalue() for word in ("Encrypting", "Training")] == [is_shown] * 2
