import pytest

from tests.support.sites import open_federation


@pytest.fixture
def federation(tmp_path):
    with open_federation(tmp_path) as federation:
        yield federation
