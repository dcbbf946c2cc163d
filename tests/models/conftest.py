import pytest

from fairveil.models.privacy.mechanisms import GaussianMechanism


@pytest.fixture
def releases(monkeypatch):
    """Return a list that records each release's exact sum, divided by its sensitivity.

    The releases add no noise.
    """
    values = []

    def release(self, total, *, sensitivity):
        values.append(total.ravel() / sensitivity)
        return total

    monkeypatch.setattr(GaussianMechanism, "release", release)
    return values
