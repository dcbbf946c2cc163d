"""Each person is on one side of the split, and has one row under ε."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairveil.core.errors import UserError
from fairveil.core.parsing.copies import identify_copies, is_counter
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.goals import PrivacyGoal
from fairveil.tasks.config import IN_MEMORY_PATH, DataConfig
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.splits.encoded import fit_training_schema
from fairveil.tasks.splits.identifiers import encode_subjects
from fairveil.tasks.splits.partition import PART_NAMES, partition_rows
from fairveil.tasks.splits.table import extract_labels_and_groups, load_labeled_table
from tests.support.commands import invoke_fairveil
from tests.support.markers import requires_data


def partition_frame(frame, test_frame=None, *, is_private=False, seed=0, **settings):
    frames = {"path": frame} | ({} if test_frame is None else {"test_path": test_frame})
    data = DataConfig(
        **dict.fromkeys(frames, IN_MEMORY_PATH), target="approved", sensitive="group", **settings
    )
    table = extract_labels_and_groups(load_source(data, frames=frames), data)
    return table, partition_rows(
        table, data, seed, DisclosurePolicy(PrivacyGoal(1 if is_private else None))
    )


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
        subject_id=["person"] if has_id else [],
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
        *(partition_frame(rows)[1].parts for rows in (frame, changed)), strict=True
    ):
        assert set(before) ^ set(after) <= {1100}


def test_under_epsilon_undeclared_copies_change_nothing_or_are_refused():
    frame = generate_applicants(1000)
    plain, copied = (
        partition_frame(rows, is_private=True)[1]
        for rows in (frame, frame.iloc[[*range(995), *range(5)]])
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
    assert identify_copies([values for _, values in frame.items()]) is None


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


FEW_COLUMNS = ["sector", "owns_home", "group", "approved"]


@pytest.mark.parametrize(
    ("copy_count", "columns"),
    [
        (5, slice(None)),
        (60, slice(None)),
        (350, slice(None)),
        (12, FEW_COLUMNS),
        (350, FEW_COLUMNS),
    ],
)
def test_under_epsilon_one_often_copied_record_is_refused(copy_count, columns):
    frame = generate_applicants(20_000).loc[:, columns]
    copies = frame.iloc[[0] * copy_count].assign(sector="astronaut")
    with pytest.raises(UserError, match=r"data\.copies"):
        partition_frame(pd.concat([frame, copies]), is_private=True)


def test_under_epsilon_declared_copies_give_one_row():
    frame = generate_applicants(2000)
    copies = frame.iloc[[0] * 350].assign(sector="astronaut")
    table, partition = partition_frame(pd.concat([frame, copies]), is_private=True, copies=True)
    assert (table.inputs["sector"].iloc[np.concatenate(partition.parts)] == "astronaut").sum() == 1


@pytest.mark.parametrize(
    "identifiers",
    [
        4 * 10**15 + np.arange(600),
        [str(10**20 + number) for number in range(600)],
        [f"12e4{number:04d}" for number in range(600)],
        ["1.1", "1.10", *(f"1.{number}" for number in range(100, 698))],
    ],
)
@pytest.mark.parametrize("is_file", [False, True])
def test_identifiers_are_compared_as_text(identifiers, is_file, tmp_path):
    frame = generate_applicants(600).assign(person=identifiers)
    frame.to_csv(tmp_path / "people.csv", index=False)
    data = DataConfig(
        path=tmp_path / "people.csv" if is_file else IN_MEMORY_PATH,
        target="approved",
        sensitive="group",
        subject_id="person",
    )
    table = extract_labels_and_groups(load_source(data, frames={"path": frame}), data)
    assert len(set(table.subject_ids)) == 600


def test_identifiers_that_a_float_has_rounded_are_refused():
    frame = generate_applicants(300).assign(person=9.1e15 + np.arange(300))
    with pytest.raises(UserError, match="rounded as a number"):
        partition_frame(frame, subject_id="person")


@pytest.mark.parametrize("has_id", [False, True])
def test_a_category_is_common_by_its_people_and_not_its_rows(has_id):
    frame = generate_applicants(3000).assign(person=range(3000))
    own_rows = frame[:60] if has_id else frame.iloc[[0] * 60]
    frame = pd.concat([frame, own_rows.assign(person=-1, sector="astronaut")])
    for seed in range(4):
        table, partition = partition_frame(
            frame, seed=seed, subject_id=["person"] if has_id else []
        )
        assert "astronaut" not in fit_training_schema(table, partition).model_dump_json()


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), row=st.integers(0, 899), has_id=st.booleans())
def test_under_epsilon_an_excluded_row_changes_no_count_and_moves_nobody(seed, row, has_id):
    frame = generate_applicants(900).assign(person=np.arange(900) // 2, key=range(900))
    changed = frame.assign(group=frame["group"].mask(frame.index == row, "X"))
    settings = {"groups": ["A", "B"], "subject_id": ["person"] if has_id else []}
    parts = []
    for rows in (frame, changed):
        table, partition = partition_frame(rows, is_private=True, seed=seed, **settings)
        keys = table.inputs["key"].to_numpy() // (1 + has_id)
        parts.append([(partition.count_rows(n), keys[getattr(partition, n)]) for n in PART_NAMES])
    for (count, keys), (changed_count, changed_keys) in zip(*parts, strict=True):
        assert count == changed_count
        assert list(changed_keys) == [key for key in keys if has_id or key != row]


@pytest.mark.parametrize(("name", "person_count"), [("id_student", 1500), ("ID", 35)])
def test_init_names_identifiers_of_many_and_of_few_people(name, person_count, tmp_path):
    people = np.arange(3000) % person_count
    generate_applicants(3000).assign(**{name: people}).to_csv(tmp_path / "t.csv", index=False)
    invoke_fairveil("init", tmp_path / "t.csv", "--out", tmp_path / "study.yaml")
    assert f"belong to {person_count:,} people" in invoke_fairveil("check", tmp_path / "study.yaml")


@requires_data("adult")
def test_adults_equal_rows_are_different_people():
    assert load_labeled_table(DataConfig(dataset="adult", public_holdout=False)).copies is None


COUNTERS = {
    "ascending": np.arange(2350),
    "descending": -10 * np.arange(2350),
    "shuffled and filtered": np.random.default_rng(0).permutation(5000)[:2350],
    "for each person": np.r_[np.ones(2000, int), 1:351],
    "text": [f"R{number:04d}" for number in range(2350)],
    "with a missing value": np.r_[0:7, np.nan, 8:2350],
}


@pytest.mark.parametrize("counter", COUNTERS)
def test_a_counter_of_any_name_hides_no_copies(counter):
    frame = generate_applicants(2000)
    frame = pd.concat([frame, frame.iloc[[0] * 350]]).assign(seq=COUNTERS[counter])
    with pytest.raises(UserError, match=r"data\.copies"):
        partition_frame(frame, is_private=True)
    _, partition = partition_frame(frame, is_private=True, copies=True)
    assert sum(map(len, partition.parts)) == 2000


def test_a_measurement_is_no_counter():
    rng = np.random.default_rng(0)
    columns = [rng.integers(high, size=2000) for high in (2, 50, 2000, 8000, 10**5)]
    columns += [rng.poisson(0.1, 2000), rng.normal(size=2000)]
    assert not any(is_counter(pd.Series(v)) for v in [*columns, *map(np.sort, columns)])


def partition_file(path, lines, *, is_private=True, **settings):
    """Return the parts' sizes, and the line numbers of the test rows, of a file with `lines`."""
    path.write_text("\n".join([*lines, ""]))
    data = DataConfig(path=path, target="approved", sensitive="group", **settings)
    table, policy = load_labeled_table(data), DisclosurePolicy(PrivacyGoal(is_private or None))
    partition = partition_rows(table, data, 0, policy)
    return partition.count_split_rows(), set(table.inputs.index[partition.test])


LINES = generate_applicants(500).to_csv(index=False).splitlines()


@pytest.mark.parametrize(
    ("index", "line"),
    [(8, "?,?,?,?,?,?,?,?"), (8, ",,NA,,,,,"), (500, "-,,,,,,,"), (1, ",,,34 years,,,,")],
)
def test_under_epsilon_a_row_with_content_is_a_null_row_or_is_refused(tmp_path, index, line):
    path, changed = tmp_path / "t.csv", [*LINES[:index], line, *LINES[index + 1 :]]
    counts, test_rows = partition_file(path, LINES, drop_incomplete=True)
    assert partition_file(path, changed, drop_incomplete=True) == (counts, test_rows - {index + 1})
    with pytest.raises(UserError, match=f"row {index + 1} .* number of rows is public"):
        partition_file(path, changed)
    assert sum(partition_file(path, changed, is_private=False)[0]) == 499


def test_under_epsilon_empty_rows_are_no_records_and_a_note_is_refused(tmp_path):
    path, lines = tmp_path / "t.csv", [*LINES, ",,,,,,,", ""]
    assert partition_file(path, lines) == partition_file(path, LINES)
    with pytest.raises(UserError, match="row 504 has one cell"):
        partition_file(path, [*lines, "51000,,,,,,,"], drop_incomplete=True)


def test_identifiers_with_thousands_separators_match_across_a_test_file():
    frame = generate_applicants(400).assign(person=[f"{n:,}" for n in range(900, 1300)])
    test_frame = generate_applicants(200, 1).assign(person=[f"{n:,}" for n in range(1200, 1400)])
    _, partition = partition_frame(frame, test_frame, subject_id=["person"])
    assert len(partition.train) + len(partition.validation) == 300
    assert len(partition.test) == 200


@pytest.mark.parametrize("marker", [None, "", " ", "NA", "#N/A"])
def test_only_an_excluded_row_may_lack_its_identifier(marker):
    identifiers = pd.DataFrame({"person": ["7", marker, marker, "07"]})
    subject_ids = encode_subjects(identifiers, "t", np.array([True, False, False, False]))
    assert list(pd.factorize(subject_ids)[0]) == [0, 1, 2, 0]
    with pytest.raises(UserError, match="is empty in 2 row"):
        encode_subjects(identifiers, "t")
