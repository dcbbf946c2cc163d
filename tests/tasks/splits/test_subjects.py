"""Each person is on one side of the split, and has one row under ε."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairveil.models.errors import UserError
from fairveil.tasks.config import IN_MEMORY_PATH, DataConfig
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.subjects import identify_copies
from fairveil.tasks.splits.table import extract_labels_and_groups
from tests.support.commands import invoke_fairveil


def partition_frame(frame, test_frame=None, *, is_private=False, seed=0, **settings):
    frames = {"path": frame} | ({} if test_frame is None else {"test_path": test_frame})
    data = DataConfig(
        **dict.fromkeys(frames, IN_MEMORY_PATH), target="approved", sensitive="group", **settings
    )
    table = extract_labels_and_groups(load_source(data, frames=frames), data)
    return table, partition_rows(table, data, seed, is_private=is_private)


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), is_private=st.booleans(), has_id=st.booleans())
def test_no_person_is_in_two_parts(seed, is_private, has_id):
    people = np.random.default_rng(seed).integers(300, size=1200)
    frame = (
        generate_applicants(1200).assign(person=people)
        if has_id
        else generate_applicants(300).iloc[people]
    )
    table, partition = partition_frame(
        frame,
        is_private=is_private,
        seed=seed,
        subject_id=["person"] * has_id,
        copies=is_private or None,
    )
    for first, second in combinations(partition.parts, 2):
        assert not set(people[first]) & set(people[second])
    kept = people[np.concatenate(partition.parts)]
    assert sorted(kept) == sorted(set(people) if is_private else people)
    assert "person" not in table.inputs


def test_changing_one_row_moves_nobody_else():
    frame = pd.concat([generate_applicants(400)] * 3, ignore_index=True)
    changed = frame.copy()
    changed.loc[1100] = frame.loc[7]
    for before, after in zip(
        *(partition_frame(each)[1].parts for each in (frame, changed)), strict=True
    ):
        assert set(before) ^ set(after) <= {1100}


def test_under_epsilon_undeclared_copies_change_nothing_or_are_refused():
    frame = generate_applicants(1000)
    plain, copied = (
        partition_frame(each, is_private=True)[1]
        for each in (frame, frame.iloc[[*range(995), *range(5)]])
    )
    assert all(map(np.array_equal, plain.parts, copied.parts))
    with pytest.raises(UserError, match=r"data\.copies"):
        partition_frame(pd.concat([frame] * 2), is_private=True)
    assert (
        len(partition_frame(pd.concat([frame] * 2), is_private=True, copies=False)[1].test) == 600
    )


def test_people_of_the_test_file_are_dropped_from_training():
    frame = generate_applicants(600).assign(person=[f"P{n % 500}" for n in range(600)])
    test_frame = frame[500:].assign(person=lambda rows: rows["person"].str.lower())
    _, partition = partition_frame(frame[:500], test_frame, subject_id="person")
    assert sorted([*partition.train, *partition.validation]) == list(range(100, 500))
    assert list(partition.test) == list(range(500, 600))


@pytest.mark.parametrize(("category_count", "column_count"), [(2, 3), (3, 6), (4, 9), (10, 6)])
def test_equal_rows_of_few_categories_are_different_people(category_count, column_count):
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.ones(category_count))
    frame = pd.DataFrame(rng.choice(category_count, (5000, column_count), p=weights))
    frame["redundant"] = frame[0] + 1
    assert frame.duplicated().any()
    assert identify_copies([cells for _, cells in frame.items()]) is None


def test_missing_identifier_is_refused():
    frame = generate_applicants(300).assign(person=[None, *range(299)])
    with pytest.raises(UserError, match=r"data\.subject_id: 'person' is empty in 1 row"):
        partition_frame(frame, subject_id="person")


def test_init_names_a_repeated_identifier(tmp_path):
    people = np.random.default_rng(0).integers(10**7, size=200).repeat(3)
    generate_applicants(600).assign(PatientNo=people).to_csv(tmp_path / "t.csv", index=False)
    invoke_fairveil("init", tmp_path / "t.csv", "--out", tmp_path / "study.yaml")
    assert 'subject_id: "PatientNo"' in (tmp_path / "study.yaml").read_text()
    assert "600 rows belong to 200 people" in invoke_fairveil("check", tmp_path / "study.yaml")
