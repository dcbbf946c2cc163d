"""`12%` is 0.12 in every format, and a setting that may mean it as 12 is refused."""

import numpy as np
import pandas as pd
import pytest

import fairveil
from fairveil.core.errors import UserError
from fairveil.core.parsing.normalization import normalize_frame
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import parse_numeric
from fairveil.runner.config.study import load_study
from fairveil.runner.storage.model_flavor import save_model
from fairveil.tasks.config import DataConfig
from fairveil.tasks.io.tables import read_table
from fairveil.tasks.multiparty.key_files import read_public_bundle
from fairveil.tasks.multiparty.key_holder_table import load_holdout
from tests.support.commands import invoke_fairveil
from tests.support.trials import load_labeled_table, load_splits, run_method

RATES = np.random.default_rng(0).integers(1, 300, 600) / 10
LOANS = pd.DataFrame(
    {
        "rate": [f"{rate}%" for rate in RATES],
        "age": np.arange(600) % 50 + 18,
        "sex": np.resize(["F", "M"], 600),
        "approved": np.where(RATES > 10, "yes", "no"),
    }
)
ROLES = {"target": "approved", "sensitive": "sex"}
SCHEMA = "{target: approved, positive: yes, negative: no, sensitive: sex, groups: [F, M], %s}"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LOANS.to_csv(tmp_path / "t.csv", index=False)
    return tmp_path / "t.csv"


def test_percentage_is_the_number_that_a_workbook_stores(tmp_path):
    texts = ["12%", "7 %", "12,3%", "-0.5%", "(5%)", "1.1%", "1e2%", "0.25", "?"]
    expected = [0.12, 0.07, 0.123, -0.005, -0.05, 0.011, 1, 0.25, np.nan]
    frame = pd.DataFrame({"rate": texts, "age": 30})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.assign(rate=expected).to_excel(tmp_path / "t.xlsx", index=False)
    for table in [normalize_frame(frame, "t"), *map(read_table, tmp_path.iterdir())]:
        np.testing.assert_array_equal(parse_numeric(table["rate"]), expected)
    as_written = read_table(tmp_path / "t.csv", ParserOptions(percent="number"))
    assert list(parse_numeric(as_written["rate"])[:3]) == [12, 7, 12.3]


@pytest.mark.parametrize(
    "settings",
    [
        {"bounds": {"Rate": [0, 100]}},
        {"categories": {"rate": [10, 20]}},
        {"target": "rate > 10"},
        {"sensitive": ["sex", "rate >= 9.5"]},
        {"baseline_prediction": "rate > 0.5"},
        {"sensitive": "rate", "groups": {"low": RATES[:99].tolist(), "other": "*"}},
        {"missing_values": [float(RATES[0])]},
        {"missing_values": {"rate": [float(RATES[0])]}},
    ],
)
def test_setting_that_may_mean_percentages_as_written_needs_the_key(path, settings):
    with pytest.raises(UserError, match=r"'rate'.*data\.percent"):
        load_labeled_table(DataConfig(path=path, **ROLES | settings))
    assert (
        len(load_labeled_table(DataConfig(path=path, percent="number", **ROLES | settings))) == 600
    )


def test_settings_in_fractions_or_with_the_sign_need_no_key(path):
    table = load_labeled_table(DataConfig(path=path, target="rate > 10%", sensitive="sex"))
    assert list(table.labels) == list(RATES > 10)
    settings = {"bounds": {"rate": [0, 1], "age": [0, 100]}, "missing_values": [-9, f"{RATES[0]}%"]}
    table = load_labeled_table(DataConfig(path=path, **ROLES | settings))
    np.testing.assert_allclose(
        parse_numeric(table.inputs["rate"]), np.where(RATES[0] == RATES, np.nan, RATES / 100)
    )
    with pytest.raises(UserError, match="Remove the percent sign"):
        load_labeled_table(
            DataConfig(path=path, target="rate > 10%", sensitive="sex", percent="number")
        )


def test_percentages_beside_bare_numbers_need_the_key():
    frame = pd.DataFrame({"rate": ["12%", "15"]})
    with pytest.raises(UserError, match=r"also 15.*data\.percent"):
        normalize_frame(frame, "t")
    actual = normalize_frame(frame, "t", ParserOptions(missing_values=[15]))
    np.testing.assert_array_equal(parse_numeric(actual["rate"]), [0.12, np.nan])


def test_init_writes_the_reading(path):
    invoke_fairveil("init", path, "data.target=approved")
    assert load_study(path.with_name("study.yaml")).configurations[0].data.percent == "fraction"


def test_audit_threshold_needs_the_key(path):
    arguments = ["audit", path, "--target=approved", "--sensitive=sex", "--score=rate", "--out=out"]
    with pytest.raises(UserError, match=r"--threshold has 10\.05.*--percent"):
        invoke_fairveil(*arguments, "--threshold=10.05")
    invoke_fairveil(*arguments, "--threshold=10.05", "--percent=number")
    assert pd.read_csv("out/results.csv")["accuracy"][0] == 1


def test_estimator_bounds_need_the_key():
    model = fairveil.LogisticClassifier(bounds={"rate": (0, 100)})
    with pytest.raises(UserError, match="percent"):
        model.fit(LOANS[["rate"]], LOANS["approved"])
    model.set_params(percent="number").fit(LOANS[["rate"]], LOANS["approved"])
    assert list(model.predict(pd.DataFrame({"rate": ["1%", "29%"]}))) == ["no", "yes"]


def test_model_reads_percentages_as_its_training_rows_had_them(path, tmp_path):
    def train(name):
        save_model(
            run_method(load_splits(path=path, **ROLES), "logistic").model_files, tmp_path / name
        )
        return tmp_path / name

    model = train("fractions")
    actual = fairveil.predict(model, LOANS)
    pd.testing.assert_frame_equal(actual, fairveil.predict(model, LOANS.assign(rate=RATES / 100)))
    assert np.mean(actual["prediction"] == LOANS["approved"]) > 0.9
    LOANS.assign(rate=RATES).to_csv(path, index=False)
    with pytest.raises(UserError, match=r"the model's range.*--percent"):
        fairveil.predict(train("numbers"), LOANS)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("bounds: {rate: [0, 100]}", None),
        ("bounds: {rate: [0, 100]}, percent: number", RATES),
        ("bounds: {rate: [0, 1]}", RATES / 100),
        ("like: t.csv", RATES / 100),
    ],
)
def test_public_key_carries_the_reading(path, keys, expected):
    path.with_name("schema.yaml").write_text(SCHEMA % keys)
    invoke_fairveil("keys", "schema.yaml", "--out", "keys")
    schema = read_public_bundle(path.with_name("keys") / "public.key").schema
    data = DataConfig(encrypted=["t.rows"], secret_key="keys/secret.key", holdout=path)
    if expected is None:
        with pytest.raises(UserError, match="--percent"):
            invoke_fairveil("encrypt", "keys/public.key", path, "--out", "t.rows")
        with pytest.raises(UserError, match=r"data\.percent"):
            load_holdout(schema, data)
        return
    assert "beyond" not in invoke_fairveil("encrypt", "keys/public.key", path, "--out", "t.rows")
    holdout = load_holdout(schema, data)
    np.testing.assert_allclose(parse_numeric(holdout.inputs["rate"]), expected)
    assert holdout.metadata.parser_options.percent == schema.parser_options.percent
