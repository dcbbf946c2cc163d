"""The host and a site refuse messages that are malformed, oversized or out of step."""

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairveil.core.errors import UserError
from fairveil.runner.federation import coordinator, host
from fairveil.runner.federation.client import HostClient
from fairveil.runner.federation.invitation import VERSION, StudyTerms, read_invitation
from fairveil.tasks.federation.messages import (
    Entry,
    Registration,
    Reply,
    Request,
    RosterReply,
    RoundHeader,
    RoundReply,
    RoundRequest,
    SiteDescription,
)
from fairveil.tasks.multiparty.identity import generate_identity
from tests.support.sites import create_study

CREDENTIALS = {"version": VERSION, "token": bytes(32)}
DESCRIPTION = SiteDescription(
    public_key=bytes(32),
    row_counts=(5, 1, 1),
    columns=("a",),
    labels=(),
    groups=((),),
    has_subjects=False,
    has_null_rows=False,
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(), values, max_size=3),
)


def create_registration(approved=None, **changes):
    return Registration(**CREDENTIALS | changes, description=DESCRIPTION, approved_roster=approved)


def create_round(values, number=0, history=bytes(32), **changes):
    entry = Entry(task="trial 0", step=0, kind="sum", size=len(values), unit=1)
    header = RoundHeader(number=number, history=history, entries=(entry,))
    masked = np.array(values, "<i8").tobytes()
    return RoundRequest(**CREDENTIALS | changes, header=header, masked=masked, shared=())


def create_coordinator(directory):
    terms = StudyTerms(study={}, sites=("a", "b"), host_certificate=b"")
    return coordinator.Coordinator(terms, directory, lambda _: None)


def start_coordinator(directory):
    started = create_coordinator(directory)
    for site in "ab":
        reply = RosterReply.from_bytes(started.register(site, create_registration().to_bytes()), "")
    for site in "ab":
        started.register(site, create_registration(reply.roster.digest).to_bytes())
    return started


def exchange(host_state, site, request):
    return RoundReply.from_bytes(host_state.exchange(site, request.to_bytes()), "")


@pytest.fixture(autouse=True, scope="module")
def poll_briefly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coordinator, "POLL_SECONDS", 0)
        yield


def test_round_adds_each_site_once_and_survives_a_restart(tmp_path):
    state = start_coordinator(tmp_path)
    for _ in range(2):
        assert exchange(state, "a", create_round([2**63 - 1, 5])).absent_sites == ("b",)
    expected = np.array([-(2**63) + 1, 3], "<i8").tobytes()
    assert exchange(state, "b", create_round([2, -2])).total == expected
    assert (
        exchange(create_coordinator(tmp_path), "a", create_round([2**63 - 1, 5])).total == expected
    )


@pytest.mark.parametrize(
    ("request_of_b", "message"),
    [
        (create_round([1, 2, 3]), "a sent step 0 of 'trial 0' .sum, 2 values.*b sent.*3 values"),
        (create_round([1, 2], history=bytes(31) + b"1"), "have received different totals"),
    ],
)
def test_mismatch_stops_the_study_for_all(tmp_path, request_of_b, message):
    state = start_coordinator(tmp_path)
    exchange(state, "a", create_round([1, 2]))
    for site, request in [("b", request_of_b), ("a", create_round([1, 2]))]:
        with pytest.raises(UserError, match=message):
            exchange(state, site, request)
    with pytest.raises(UserError, match="a and b are out of step in round 0"):
        state.wait_for_end(0)


@pytest.mark.parametrize(
    ("request_of_b", "message"),
    [
        (create_round([1], number=1), "b is out of step: it sent round 1"),
        (create_round([1], version="0.2.0"), "b runs fairveil '0.2.0'"),
        (create_round([1], token=b"1" * 32), "invitation of b has already been used"),
        (create_round([1]).model_copy(update={"masked": b""}), "a round of b is malformed"),
    ],
)
def test_refused_request_leaves_the_round_open(tmp_path, request_of_b, message):
    state = start_coordinator(tmp_path)
    with pytest.raises(UserError, match=message):
        exchange(state, "b", request_of_b)
    assert exchange(state, "a", create_round([1])).absent_sites == ("b",)


def test_no_round_starts_before_all_sites_approve(tmp_path):
    state = create_coordinator(tmp_path)
    for site in "ab":
        state.register(site, create_registration(bytes(32)).to_bytes())
    with pytest.raises(UserError, match="out of step"):
        exchange(state, "a", create_round([1]))


def mutate(data, value):
    """Replace one node of the tree `value` by any MessagePack value."""
    if not (isinstance(value, dict | list) and value) or data.draw(st.integers(0, 9)) == 0:
        return data.draw(VALUES)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = mutate(data, value[key])
    return value


def fuzz(data, message):
    content = msgpack.packb(mutate(data, msgpack.unpackb(message.to_bytes())))
    start = data.draw(st.integers(0, 3 * len(content)))  # usually past the end
    return (
        content[:start]
        + data.draw(st.binary(max_size=2)) * (start < len(content))
        + content[start + 1 :]
    )


def get_refusal(call, default):
    """Return the message of the `UserError` of `call`, or `default`. Other errors propagate."""
    try:
        call()
    except UserError as error:
        return f" {error} "
    return default


@settings(max_examples=300)
@given(st.data())
def test_fuzzed_messages_are_accepted_or_refused_by_name(tmp_path_factory, data):
    method, message = data.draw(
        st.sampled_from(
            [
                ("register", create_registration()),
                ("exchange", create_round([1, 2])),
                ("withdraw", Request(**CREDENTIALS)),
                ("finish", Request(**CREDENTIALS)),
            ]
        )
    )
    state = start_coordinator(tmp_path_factory.mktemp("host"))
    assert " b " in get_refusal(lambda: getattr(state, method)("b", fuzz(data, message)), " b ")
    reply = data.draw(
        st.sampled_from([RoundReply(total=bytes(8), shared=((b"",),)), RosterReply()])
    )
    expected = " the reply is malformed"
    assert expected in get_refusal(
        lambda: reply.from_bytes(fuzz(data, reply), "the reply"), expected
    )


def test_oversized_message_and_uninvited_certificate_are_refused(federation, monkeypatch):
    monkeypatch.setattr(host, "MAX_MESSAGE_BYTES", 2**16)
    federation.start_host(create_study())
    invitation = read_invitation(federation.host_directory / "north.invitation")
    with pytest.raises(UserError, match="a message is over the limit"):
        HostClient(invitation, print).call("exchange", create_round([0] * 2**14), RoundReply)
    stranger = invitation.model_copy(update={"identity": generate_identity("site-0")})
    with pytest.raises((TimeoutError, UserError)):
        HostClient(stranger, print).call("register", create_registration(), Reply, timeout=-1)
    assert not any("joined" in line for line in federation.host_log)
