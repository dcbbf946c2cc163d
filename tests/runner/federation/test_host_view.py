"""What the host sees of a site in a whole study."""

import numpy as np
import pytest
from scipy import stats

from fairveil.models.privacy.federated import FederatedMechanism
from fairveil.runner.federation.coordinator import Coordinator
from fairveil.tasks.federation.journal import Journal
from fairveil.tasks.federation.messages import RoundRequest
from tests.support.sites import create_study, generate_site_tables, open_federation

STUDY = create_study(
    method={"kind": "laftr", "epsilon": 3, "epochs": 3, "batch_size": 1000, "max_gap": 0.1},
    grid=[{}, {"method.kind": ["encrypted"], "method.epochs": [0]}],
    explain=True,
)


def test_hosts_view_of_each_site_is_uniform(federation, monkeypatch):
    requests, exchange = {}, Coordinator.exchange

    def record(self, site, message):
        request = RoundRequest.from_bytes(message, "")
        requests.setdefault(site, {})[request.header.number] = request
        return exchange(self, site, message)

    record.__name__ = "exchange"
    monkeypatch.setattr(Coordinator, "exchange", record)
    federation.run(STUDY, generate_site_tables())
    views = [b"".join(r.masked for r in rounds.values()) for rounds in requests.values()]
    north, south, east = (np.frombuffer(view, np.int64) for view in views)

    def compute_p_value(words):
        """Test the highest byte, which in a real sum is nearly always 0 or 255."""
        return stats.chisquare(np.bincount(words.view(np.uint8)[7::8], minlength=256)).pvalue

    assert len(north) > 4_000
    for words in (north, south, east, north + south, north - south):
        assert compute_p_value(words) > 1e-6
        assert len(np.unique(words >> 24)) >= len(words) - 1  # so no mask was used twice
    assert compute_p_value(north + south + east) < 1e-100


def test_a_site_sends_nothing_else_that_depends_on_a_row(tmp_path, monkeypatch):
    """Given the same noised sums, a site whose rows differ sends the same bytes."""
    tables, noised, add_noise = generate_site_tables(), {}, FederatedMechanism._add_noise
    changed = tables["north"].copy()
    changed.iloc[::100, [0, 4, 5, 6, 7]] = [1e9, "rare sector", "?", "B", "yes"]

    def replay_noise(self, total, noise_std):
        link = self._link
        own_site = link._exchanger._journal.path.parts[-3]
        key = own_site, link._current.task.name, link._current.step_count
        return noised.setdefault(key, add_noise(self, total, noise_std))

    def record_keys(self, counts):  # the keys are noised together with their counts
        key = "keys", self._link._exchanger._journal.path.parts[-3], self._link._current.step_count
        return select_keys(self, noised.setdefault(key, counts))

    select_keys = FederatedMechanism.select_keys
    monkeypatch.setattr(FederatedMechanism, "_add_noise", replay_noise)
    monkeypatch.setattr(FederatedMechanism, "select_keys", record_keys)
    monkeypatch.setattr(
        "fairveil.tasks.federation.masking.PairwiseMasks.mask_values", lambda _, v, c: v.tobytes()
    )
    views = []
    for name, table in [("first", tables["north"]), ("second", changed)]:
        (directory := tmp_path / name).mkdir()
        with open_federation(directory) as federation:
            federation.run(STUDY, tables | {"north": table})
        journal = Journal(directory / "north/site-only/journal.db")
        ((_, description),) = journal.iterate_descriptions()
        rounds = [(r.header.entries, r.masked, r.shared) for _, r in journal.iterate_requests()]
        views.append((description.partition(b"row_counts")[2], rounds))
        journal.close()
    assert len(views[0][1]) > 30
    assert views[0] == views[1]


@pytest.mark.parametrize("kind", ["laftr", "encrypted"])
def test_site_with_only_null_rows_keeps_in_step(federation, monkeypatch, kind):
    """A host can turn any of a site's rows into null rows, and must not see when none is left."""
    monkeypatch.setattr("fairveil.tasks.federation.site_table._validate_rows", lambda *_: None)
    tables = generate_site_tables()
    tables["north"] = tables["north"].assign(group="C")
    method = {"kind": kind, "epsilon": 20, "max_gap": 0.1, "selection_rate": 0.4}
    method |= {"epochs": 2, "fairness_weight": 1} if kind == "laftr" else {}
    study = create_study({"groups": ["A", "B"]}, method=method, explain=True)
    north, south, _ = federation.run(study, tables).values()
    assert (
        north.finished[0][1].metrics["accuracy"] == south.finished[0][1].metrics["accuracy"] > 0.6
    )
