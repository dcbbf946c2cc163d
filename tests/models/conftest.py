import pytest

from fairveil.models.privacy.mechanisms import GaussianMechanism


@pytest.fixture
def releases(monkeypatch):
    """What goes into each release, over its stated sensitivity, with the noise left out."""
    values = []

    def release(self, total, *, sensitivity):
        values.append(total.ravel() / sensitivity)
        return total

    monkeypatch.setattr(GaussianMechanism, "release", release)
    return values
