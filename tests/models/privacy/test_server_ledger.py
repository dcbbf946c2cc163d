"""A server's ledger: composition, replay, durability and concurrent servers."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from opacus.accountants.analysis.gdp import eps_from_mu

from fairveil.core.errors import UserError
from fairveil.models.privacy.server_ledger import (
    People,
    RefusedRequestError,
    ServerLedger,
    ServerLimit,
)

LIMIT = ServerLimit(max_epsilon=8, delta=1e-5)
MULTIPLIER = LIMIT.min_noise_multiplier
TRAINING = People(["table"], "index", ["training"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "ledger"


def release(path, request_id, people=TRAINING, compute_reply=lambda: b"reply"):
    """Make one release by a new ledger object, as a restarted server would."""
    return ServerLedger(path, LIMIT).release(request_id, [people], MULTIPLIER, compute_reply)


def count_studies(path, key="table"):
    """Return how many releases of `MULTIPLIER` have the spent ε, by Opacus."""
    spent = ServerLedger(path, LIMIT).compute_spent_epsilon([key])
    epsilons = [0, *(eps_from_mu(mu=count**0.5 / MULTIPLIER, delta=1e-5) for count in (1, 2, 3))]
    return epsilons.index(pytest.approx(spent, abs=1e-6))


def test_three_studies_reach_the_limit_and_a_fourth_is_never_computed(path):
    for count in (1, 2, 3):
        release(path, str(count))
        assert count_studies(path) == count
    assert eps_from_mu(mu=3**0.5 / MULTIPLIER, delta=1e-5) == pytest.approx(8, abs=1e-4)
    with pytest.raises(RefusedRequestError, match=r"ε = 8 has been spent.* --max-epsilon 8"):
        release(path, "4", compute_reply=pytest.fail)
    assert release(path, "1", compute_reply=pytest.fail) == (b"reply", False)
    assert count_studies(path) == 3


def test_parts_of_one_split_are_disjoint_and_other_splits_add(path):
    for part in ("training", "validation", "test"):
        release(path, part, TRAINING._replace(parts=[part]))
    assert count_studies(path) == 1
    release(path, "other split", People(["table"], "other index", ["test"]))
    assert count_studies(path) == 2
    release(path, "other people", People(["other table"], "third index", ["test"]))
    assert (count_studies(path), count_studies(path, "other table")) == (2, 1)


def test_charges_are_linked_through_a_chain_of_shared_keys(path):
    for index, keys in enumerate(["ab", "bc", "cd"]):
        release(path, keys, People(list(keys), str(index), ["training"]))
    assert count_studies(path, "a") == 3


def test_reply_that_fails_is_not_charged(path):
    with pytest.raises(ZeroDivisionError):
        release(path, "1", compute_reply=lambda: 1 / 0)
    assert count_studies(path) == 0


def test_missing_owner_file_is_not_blamed_on_the_ledger(path, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"north\.rows"):
        release(path, "1", compute_reply=(tmp_path / "north.rows").read_bytes)
    assert count_studies(path) == 0


def test_ledger_that_cannot_be_created_is_refused(path):
    path.parent.write_text("a file, where the directory should be")
    with pytest.raises(UserError, match=r"cannot use the ledger .* --ledger"):
        release(path, "1")


def test_concurrent_servers_stay_within_one_limit(path):
    def request(index):
        with suppress(RefusedRequestError):
            return release(path, str(index), compute_reply=lambda: time.sleep(0.05) or b"reply")

    with ThreadPoolExecutor(8) as executor:
        assert len(list(filter(None, executor.map(request, range(8))))) == 3


def test_damaged_or_newer_ledger_is_refused(path):
    release(path, "1")
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(UserError, match="newer fairveil"):
        release(path, "2")
    path.write_bytes(b"damaged" * 1000)
    with pytest.raises(UserError, match=r"cannot use the ledger .* --ledger"):
        release(path, "2")
