"""What a site and the host refuse, and how little a refusal tells the others."""

import json
import shutil
from functools import partial

import pandas as pd
import pytest

from fairveil.core.errors import UserError
from fairveil.models.privacy.federated import SiteAccountant
from fairveil.runner.federation.coordinator import Coordinator
from fairveil.runner.federation.study import create_federated_study
from tests.support.commands import wait_until
from tests.support.sites import DECLARED, SITES, create_study, generate_site_tables

STUDY, TABLES = create_study(DECLARED), generate_site_tables()


def edit_invitation(federation, edit):
    path = federation.host_directory / "north.invitation"
    edit(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def assert_refused_in_silence(federation, future, message):
    with pytest.raises(UserError, match=message):
        future.result(60)
    assert not any("north has" in line for line in federation.host_log)
    assert not list(federation.directory.glob("state/fairveil/sites/*.json"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": {"kind": "this:Zen"}}, "'this:Zen' cannot run across sites"),
        ({"grid": {"method.kind": ["laftr", "this:Zen"]}}, "'this:Zen' cannot run"),
        ({"grid": {"method.kind": "this:Zen"}}, "'this:Zen' cannot run"),
        ({"metrics": ["this:s"]}, "does not take 'metrics'"),
        ({"search": {"space": {}}}, "does not take 'search'"),
        ({"method": {"kind": "laftr"}}, "has no privacy guarantee"),
        ({"grid": {"method.epsilon": [1, None]}}, "has no privacy guarantee"),
        ({"method": {"kind": "laftr", "epsilon": 1, "private_adversary": False}}, "no privacy"),
        ({"method": {"kind": "encrypted", "epsilon": 1, "epochs": 2}}, "takes no steps"),
        ({"grid": {"method.backbone_weights": ["a"]}}, "take 'method.backbone_weights'"),
        ({"grid": {"data.public_holdout": [True]}}, "take 'grid.data.public_holdout'"),
        ({"method": {"kind": "laftr", "epsilon": 1, "delta": 1e-3}}, "delta must be at most"),
        ({"data": {"targt": "a"}}, "Did you mean 'data.target'"),
        ({"federation": {"honest_sites": 4}}, "there are 3 sites"),
        ({"data": {"sensitive": "group"}}, "data.target is missing"),
        ({"data": []}, "needs the sections"),
        *(
            ({"data": STUDY["data"] | {key: "x"}}, f"does not take 'data.{key}'")
            for key in ("dataset", "public_holdout", "time_column", "test_path", "images")
        ),
        *(
            ({"data": STUDY["data"] | {key: "x"}}, f"data.{key} is for each site to say")
            for key in ("path", "subject_id", "copies", "header_row", "sheet", "check_rows")
        ),
    ],
)
def test_study_that_a_site_cannot_trust_is_refused(changes, message, capsys):
    with pytest.raises(UserError, match=message):
        create_federated_study(STUDY | changes, 3)
    assert not capsys.readouterr().out  # importing `this` prints


def test_site_checks_the_study_itself(federation):
    federation.start_host(STUDY)
    edit_invitation(federation, lambda c: c["terms"]["study"]["data"].update(public_holdout=True))
    future = federation.start_site("north", TABLES["north"])
    assert_refused_in_silence(federation, future, "refuses the study.*public_holdout")


def test_host_cannot_make_a_persons_row_the_header(federation):
    table = pd.DataFrame({"name": list("abcdefgh"), "town": list("stuvwxyz"), "age": range(30, 38)})
    federation.start_host(create_study({"target": "c", "sensitive": "u"}))
    assert_refused_in_silence(federation, federation.start_site("north", table), "no column 'c'")


def test_nothing_is_sent_before_approval_or_past_the_limit(federation):
    def decline(question):
        raise UserError("not approved")

    federation.start_host(STUDY | {"repeats": 4})
    start = partial(federation.start_site, "north", TABLES["north"])
    assert_refused_in_silence(federation, start(confirm=decline), "not approved")
    shown = federation.logs["north"].getvalue()
    assert all(text in shown for text in ("kind: encrypted", ", ".join(SITES), "ε = 4.4", "1,200"))
    assert_refused_in_silence(federation, start(max_epsilon=4), r"ε = 4\.4.* past --max-epsilon 4")


def test_host_cannot_lower_a_sites_noise_without_its_consent(federation):
    federation.start_host(STUDY | {"federation": {"honest_sites": 3}})
    start = partial(federation.start_site, "north", TABLES["north"], max_epsilon=2)
    assert_refused_in_silence(federation, start(), r"ε = 3\.7")
    questions = []
    futures = {site: federation.start_site(site, TABLES[site]) for site in SITES[1:]}
    futures["north"] = start(trusted_site_count=3, confirm=questions.append)
    federation.wait_for_sites(futures)
    assert "fingerprint" in questions[1]


def test_accountant_stops_a_study_whose_forecast_was_too_low(federation, monkeypatch):
    monkeypatch.setattr(SiteAccountant, "forecast_epsilon", lambda *_: 0.1)
    with pytest.raises(UserError, match=r"past --max-epsilon 1\.5"):
        federation.run(STUDY, TABLES, max_epsilon=1.5)
    for path in federation.directory.glob("state/fairveil/sites/*.json"):
        assert 0.1 < json.loads(path.read_text())["epsilon"] <= 1.5


def test_total_above_the_forecast_needs_another_approval(federation, monkeypatch):
    def approve_the_study_alone(question):
        if "the forecast was" in question:
            raise UserError("not approved")

    monkeypatch.setattr(SiteAccountant, "forecast_epsilon", lambda *_: 1.9)
    with pytest.raises(UserError, match="not approved"):
        federation.run(STUDY, TABLES, confirm=approve_the_study_alone)
    paths = federation.directory.glob("state/fairveil/sites/*.json")
    assert {json.loads(path.read_text())["epsilon"] for path in paths} == {1.9}


def test_earlier_studies_count_after_their_output_is_deleted(federation):
    federation.run(STUDY, TABLES, max_epsilon=3)
    shutil.rmtree(federation.directory / "north")
    disguise = {"missing_values": {"owns_home": ["yes", "no"]}, "drop": ["age"]}
    federation.start_host(create_study(disguise), ("west", "south"), name="second-host")
    resaved = TABLES["north"].sample(frac=0.8, random_state=0).rename(columns=str.upper)
    with pytest.raises(UserError, match=r"1 earlier study\(s\) of this table spent 2"):
        federation.start_site("west", resaved, max_epsilon=3).result(60)
    federation.start_site("west", generate_site_tables(seed=1)["north"], max_epsilon=3)
    federation.wait_for_line("west", "Waiting for south")


def test_wrong_reused_and_outdated_invitations_are_refused(federation):
    start = partial(federation.start_site, "north", TABLES["north"])
    federation.start_host(STUDY, name="old-host")
    federation.stop_host()
    federation.start_host(STUDY)
    with pytest.raises(UserError, match="invitation is not from the host at"):
        start(invitation=federation.directory / "old-host/north.invitation").result(60)
    with pytest.raises(UserError, match=r"north\.csv is not an invitation"):
        start(invitation=federation.directory / "north.csv").result(60)
    start()
    federation.wait_for_line("north", "Waiting for south, east.")
    with pytest.raises(UserError, match="invitation of north has already been used"):
        start(out="again").result(60)
    edit_invitation(federation, lambda content: content.update(version="0.1.0"))
    with pytest.raises(UserError, match=r"is from fairveil '0\.1\.0', and not"):
        start(out="again").result(60)


def test_site_that_lacks_a_column_withdraws_and_can_return(federation):
    federation.start_host(create_study())
    futures = {site: federation.start_site(site, TABLES[site]) for site in SITES[1:]}
    with pytest.raises(UserError, match="lacks 'owns_home'"):
        federation.start_site("north", TABLES["north"].drop(columns="owns_home")).result(60)
    wait_until(lambda: "north has withdrawn." in federation.host_log)
    futures["north"] = federation.start_site("north", TABLES["north"], out="corrected")
    assert federation.wait_for_sites(futures)["north"].finished


def test_rare_group_is_neither_published_nor_shown_by_a_refusal(federation):
    north = TABLES["north"].assign(patient=range(1200))
    north.iloc[1:31, -3:] = ["rare group", "yes", 1]  # the visits of one person
    federation.start_host(STUDY)
    futures = {site: federation.start_site(site, TABLES[site]) for site in SITES[1:]}
    futures["north"] = federation.start_site("north", north, settings={"subject_id": "patient"})
    assert federation.wait_for_sites(futures)["north"].trials[0].dataset.group_names == ("A", "B")
    assert "rare" not in (federation.directory / "north/site-only/sent.csv").read_text()
    assert "Left out 30 row(s) here" in federation.logs["north"].getvalue()


def test_sites_that_spell_a_label_differently_are_refused(federation):
    north = TABLES["north"].replace({"approved": {"no": "refused"}})
    with pytest.raises(UserError, match=r"the labels 'no', 'refused', 'yes'\. Spell them alike"):
        federation.run(STUDY, TABLES | {"north": north})


@pytest.mark.parametrize("field", ["study_digest", "sites"])
def test_roster_that_differs_from_the_invitation_is_refused(federation, monkeypatch, field):
    def forge_roster(self):
        if not (roster := get_roster(self)):
            return None
        north = roster.sites["north"].model_copy(update={"row_counts": (1, 1, 1)})
        forged = {"study_digest": bytes(32), "sites": roster.sites | {"north": north}}
        return roster.model_copy(update={field: forged[field]})

    get_roster = Coordinator._roster.fget
    monkeypatch.setattr(Coordinator, "_roster", property(forge_roster))
    with pytest.raises(UserError, match="roster differs from the invitation"):
        federation.run(STUDY, TABLES)


def test_host_resumes_only_its_own_study(federation):
    federation.start_host(STUDY)
    federation.stop_host()
    with pytest.raises(UserError, match="holds the invitations to another study"):
        federation.start_host(STUDY | {"repeats": 2})
    with pytest.raises(UserError, match=r"'\.\./x' is not a name"):
        federation.start_host(STUDY, ("a", "../x"))
    with pytest.raises(UserError, match="different names"):
        federation.start_host(STUDY, ("a", "A"))
