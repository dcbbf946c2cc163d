import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fairveil.core.errors import UserError
from fairveil.tasks.federation.journal import Journal
from fairveil.tasks.federation.masking import PairwiseMasks, derive_public_key, generate_private_key
from fairveil.tasks.federation.messages import Entry, Request, Roster, RoundReply, SiteDescription
from fairveil.tasks.federation.rounds import Contribution, RoundExchanger

KEYS = [generate_private_key() for _ in range(4)]
PUBLIC_KEYS = list(map(derive_public_key, KEYS))


def create_exchanger(path, key, send):
    fields = {"columns": (), "labels": (), "groups": (), "has_subjects": 0, "has_null_rows": 0}
    sites = {
        name: SiteDescription(public_key=public_key, row_counts=(1, 1, 1), **fields)
        for name, public_key in zip("ab", PUBLIC_KEYS, strict=False)
    }
    roster, credentials = (
        Roster(study_digest=bytes(32), sites=sites),
        Request(version="", token=bytes(32)),
    )
    return RoundExchanger(roster, key, credentials, Journal(path), send)


def create_sum(step, size=4):
    return Contribution(Entry(task="t", step=step, kind="sum", size=size), bytes(8 * size))


@given(arrays(np.int64, st.tuples(st.integers(2, 4), st.integers(0, 20))), st.binary())
def test_masks_cancel_in_the_total(values, context):
    masked = [
        PairwiseMasks(key, PUBLIC_KEYS[: len(values)]).mask_values(row, context)
        for key, row in zip(KEYS, values, strict=False)
    ]
    total = sum(np.frombuffer(content, "<u8").astype(object) for content in masked)
    assert not ((total - values.astype(object).sum(axis=0)) % 2**64).any()


@pytest.mark.parametrize("other", [PUBLIC_KEYS[0], bytes(32)], ids=["own", "zero"])
def test_key_that_would_void_a_mask_is_refused(other):
    with pytest.raises(UserError, match="key"):
        PairwiseMasks(KEYS[0], [PUBLIC_KEYS[0], other])


@pytest.mark.parametrize("is_forked", [False, True])
def test_masks_stop_cancelling_once_the_host_gives_different_totals(tmp_path, is_forked):
    requests = []
    for index in range(2):

        def send(request, index=index):
            requests.append(request)
            return RoundReply(total=bytes([index if is_forked else 0]) + bytes(31))

        exchanger = create_exchanger(tmp_path / str(index), KEYS[index], send)
        for step in range(2):
            exchanger.exchange([create_sum(step)])
    first, second = (np.frombuffer(request.masked, "<i8") for request in requests[1::2])
    assert (first + second).any() == is_forked


def test_reply_of_another_size_and_a_changed_replay_are_refused(tmp_path):
    exchanger = create_exchanger(tmp_path / "j", KEYS[0], lambda _: RoundReply(total=bytes(32)))
    exchanger.exchange([create_sum(0)])
    with pytest.raises(UserError, match="differs from the one in"):
        exchanger.find_reply(create_sum(0, size=5).entry)
    with pytest.raises(UserError, match="reply to round 1 has the wrong size"):
        exchanger.exchange([create_sum(1, size=5)])
