"""A party that is killed resumes, and no release is made twice."""

import shutil
from collections import defaultdict

import pandas as pd
import pytest

from fairveil.core.errors import UserError
from fairveil.runner.federation.client import HostClient
from fairveil.runner.federation.coordinator import Coordinator
from fairveil.tasks.federation import lockstep
from fairveil.tasks.federation.journal import Journal
from fairveil.tasks.federation.messages import RoundRequest
from tests.support.commands import wait_until
from tests.support.sites import SITES, Stopped, create_study, generate_site_tables

STUDY = create_study(
    method={"kind": "laftr", "epsilon": 2, "epochs": 2, "batch_size": 1000},
    grid=[{"method.kind": ["encrypted"], "method.epochs": [0]}, {"method.clip": [1, 2]}],
)


@pytest.fixture
def received(monkeypatch):
    """The distinct messages that the host has received, by site and round."""
    messages, exchange = defaultdict(set), Coordinator.exchange

    def record(self, site, message):
        messages[site, RoundRequest.from_bytes(message, "").header.number].add(message)
        return exchange(self, site, message)

    record.__name__ = "exchange"
    monkeypatch.setattr(Coordinator, "exchange", record)
    return messages


@pytest.fixture
def kill_points(monkeypatch):
    """A list of (round, whether after the reply) at which the site `north` stops, once each."""
    points, call, create = [], HostClient.call, HostClient.__init__

    def remember_site(self, invitation, log):
        create(self, invitation, log)
        self.site = invitation.site

    def call_until_killed(self, method, request, *arguments, **options):
        def stop_if_due(has_reply):
            if (self.site, method) == ("north", "exchange") and points[:1] == [
                (request.header.number, has_reply)
            ]:
                del points[0]
                raise Stopped

        stop_if_due(False)
        reply = call(self, method, request, *arguments, **options)
        stop_if_due(True)
        return reply

    monkeypatch.setattr(HostClient, "__init__", remember_site)
    monkeypatch.setattr(HostClient, "call", call_until_killed)
    return points


def start_study(federation):
    federation.start_host(STUDY)
    return {s: federation.start_site(s, table) for s, table in generate_site_tables().items()}


def test_killed_site_and_host_resume_and_repeat_no_release(
    federation, received, kill_points, monkeypatch
):
    monkeypatch.setattr(lockstep, "MAX_ACTIVE_TASK_COUNT", 2)
    kill_points += [(0, False), (5, True), (9, True), (17, False), (25, True)]
    futures = start_study(federation)
    for index in range(len(kill_points)):
        assert isinstance(futures["north"].exception(60), Stopped)
        if index == 1:
            federation.wait_for_line("south", "Waiting for north.")
        if index in (1, 2):
            federation.stop_host()
            federation.wait_for_line("east", "Waiting for the host")
            federation.start_host(STUDY)
        futures["north"] = federation.start_site("north")
    results = federation.wait_for_sites(futures)

    assert {len(messages) for messages in received.values()} == {1}
    assert results["north"].total_privacy == results["south"].total_privacy
    assert results["north"].total_privacy.unfinished_attempt_count == 0
    for name in ("weights.safetensors", "model.json"):
        for index in range(3):
            paths = (federation.directory / s / f"models/trial-000{index}" / name for s in SITES)
            assert len({path.read_bytes() for path in paths}) == 1
    log = pd.read_csv(federation.directory / "north/site-only/sent.csv").query("kind == 'sum'")
    assert not log.duplicated(["task", "step"]).any()
    sent = (RoundRequest.from_bytes(m, "") for (s, _), (m,) in received.items() if s == "north")
    assert log["bytes"].sum() == sum(len(request.masked) for request in sent)
    assert len(list((federation.directory / "state/fairveil/sites").glob("*.json"))) == 3

    # A finished study needs no host.
    assert federation.start_site("north").result(60).finished


def test_older_copy_of_the_output_directory_is_refused(
    federation, received, kill_points, monkeypatch
):
    def stop_before_storing(self, request):
        if request.header.number == 9 and "north" in self.path.parts and errors:
            raise errors.pop()
        add_request(self, request)

    add_request, errors = Journal.add_request, [Stopped()]
    monkeypatch.setattr(Journal, "add_request", stop_before_storing)
    kill_points.append((9, True))  # round 9 selects categories, and has no masked sum
    north, directory = start_study(federation)["north"], federation.directory
    north.exception(60)
    shutil.copytree(directory / "north", directory / "backup")
    assert isinstance(federation.start_site("north").exception(60), Stopped)
    with pytest.raises(UserError, match="older copy: this site has already sent round 9"):
        federation.start_site("north", out="backup").result(60)
    assert {len(messages) for messages in received.values()} == {1}


def test_changed_table_or_invitation_cannot_resume(federation, kill_points):
    kill_points.append((3, True))
    start_study(federation)["north"].exception(60)
    invitation = federation.host_directory / "south.invitation"
    with pytest.raises(UserError, match="belongs to another invitation"):
        federation.start_site("north", invitation=invitation).result(60)
    table = generate_site_tables()["north"]
    with pytest.raises(UserError, match="began with another table"):
        federation.start_site("north", table.assign(age=table.age + 1)).result(60)


def test_two_processes_cannot_share_an_output_directory(federation):
    federation.start_host(STUDY)
    federation.start_site("north", generate_site_tables()["north"])
    wait_until(lambda: "north has joined" in "".join(federation.host_log))
    with pytest.raises(UserError, match="another `fairveil join` is using it"):
        federation.start_site("north").result(60)
