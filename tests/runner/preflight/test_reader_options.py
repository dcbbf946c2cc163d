"""Every command reads a file that needs parser options, and `init` and the model store them."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image

from fairveil.core.errors import UserError
from fairveil.core.parsing.options import ParserOptions
from fairveil.runner.cli.options import READER_OPTIONS
from fairveil.runner.config.study import load_study
from fairveil.runner.reporting.style import render_plot
from fairveil.runner.storage.model_flavor import save_model
from fairveil.tasks.config import DataConfig
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.table import load_labeled_table
from tests.support.commands import invoke_fairveil, run_fairveil
from tests.support.trials import derive_splits, load_splits, run_method

COLUMNS = "доход,город,пол,срок"
OPTIONS = ["--encoding", "cp1251", "--columns", COLUMNS]


def make_loans(row_count=600):
    rng = np.random.default_rng(0)
    income = rng.integers(1000, 9000, row_count) / 100
    columns = [
        np.where(np.arange(row_count) % 20, income, -9),
        rng.choice(["Уфа", "Омск"], row_count),
        ["иной"] * 3 + list(rng.choice(["жен", "муж"], row_count - 3)),
        np.where(
            income > rng.normal(50, 15, row_count),
            "рано",
            rng.choice(["поздно", "никогда"], row_count),
        ),
    ]
    return pd.DataFrame(dict(zip(COLUMNS.split(","), columns, strict=True)))


@pytest.fixture
def loans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = make_loans()
    table.to_csv("t.csv", sep=";", decimal=",", header=False, index=False, encoding="cp1251")
    return table


def test_every_parser_option_is_a_command_option():
    assert set(READER_OPTIONS) == set(ParserOptions.model_fields)


def test_init_check_and_predict_share_the_options(loans, tmp_path):
    keys = ["encoding=cp1251", f"columns=[{COLUMNS}]", "missing_values=-9", "groups=[жен, муж]"]
    keys += ["target=срок", "positive=рано", "sensitive=пол"]
    invoke_fairveil("init", "t.csv", *(f"data.{key}" for key in keys))
    assert "Left out 3 row(s) outside data.groups" in invoke_fairveil("check", "study.yaml")
    data = load_study(tmp_path / "study.yaml").configurations[0].data
    assert (data.separator, data.decimal) == (";", "comma")
    table = load_labeled_table(data)
    assert list(table.labels) == list(loans["срок"][3:] == "рано")
    splits = derive_splits(table, partition_rows(table, data, 0))
    save_model(run_method(splits, "logistic").model_files, tmp_path / "model")

    invoke_fairveil("predict", "model", "t.csv", "--out", "a.csv")
    loans.iloc[:, 1::-1].replace(-9, np.nan).to_csv("plain.csv", index=False)
    invoke_fairveil("predict", "model", "plain.csv", "--encoding", "utf-8", "--out", "b.csv")
    actual = pd.read_csv("a.csv")
    pd.testing.assert_frame_equal(actual, pd.read_csv("b.csv"))
    assert set(actual["prediction"]) == {"рано", "not рано"}
    assert np.mean((actual["prediction"] == "рано") == (loans["срок"] == "рано")) > 0.75


def test_audit_takes_the_options(loans):
    column_options = [
        "--target",
        "срок",
        "--positive",
        "рано",
        "--sensitive",
        "пол",
        "--prediction",
        "срок",
    ]
    groups = ["--groups", "{муж: муж, другие: '*'}"]
    invoke_fairveil("audit", "t.csv", *column_options, *groups, *OPTIONS, "--out", "audit")
    assert pd.read_csv("audit/results.csv")["accuracy"][0] == 1
    assert set(pd.read_csv("audit/groups.csv")["group"]) == {"муж", "другие"}


def test_keys_and_encrypt_take_the_options(loans, tmp_path):
    (tmp_path / "schema.yaml").write_text(
        f"{{like: t.csv, encoding: cp1251, columns: [{COLUMNS}], target: срок, positive: рано, "
        "sensitive: пол, groups: [жен, муж]}",
        encoding="utf-8",
    )
    invoke_fairveil("keys", "schema.yaml", "--out", "keys")
    arguments = ["keys/public.key", "t.csv", *OPTIONS, "--groups", "жен,муж", "--out", "t.rows"]
    assert "encrypted rows of 600 people" in invoke_fairveil("encrypt", *arguments)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"groups": [["иной", "жен"], "муж"]}, ("иной or жен", "муж")),
        ({"groups": {"f": "ЖЕН", "rest": "*"}}, ("f", "rest")),
        ({"groups": {}}, r"group 'иной'.*data\.groups.*\['жен', 'муж'\]"),
        ({"groups": ["жен", "мужч"]}, "Did you mean 'муж'"),
        ({"groups": {"a": ["жен", "иной"]}}, "every group to keep"),
        ({"groups": {"a": "жен", "b": ["жен", "муж"]}}, "in two groups"),
        ({"positive": None}, r"against the rest.*data\.positive"),
        ({"missing_values": {"дохот": -9}}, "Did you mean 'доход'"),
    ],
)
def test_groups_are_kept_merged_or_refused(tmp_path, settings, expected):
    make_loans().to_csv(path := tmp_path / "t.csv", index=False)
    defaults = {"target": "срок", "positive": ["рано", "поздно"], "groups": ["жен", "муж"]}
    data = DataConfig(path=path, sensitive="пол", **defaults | settings)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            load_labeled_table(data)
        return
    table = load_labeled_table(data)
    assert (table.metadata.group_names, len(table)) == (expected, 600)
    assert table.metadata.label_names == ("никогда", "рано or поздно")


def test_numbers_among_letter_codes_are_categories(tmp_path):
    codes = np.resize([*range(400, 440), "V58", "E88"], 600)
    make_loans()[3:].assign(diagnosis=codes[3:]).to_csv(tmp_path / "t.csv", index=False)
    splits = load_splits(path=tmp_path / "t.csv", target="срок", positive="рано", sensitive="пол")
    assert "diagnosis" not in splits.schema.feature_names
    assert any(name.startswith("diagnosis = 4") for name in splits.schema.feature_names)


def test_figures_draw_east_asian_labels(caplog):
    def render_label(label):
        figure = Figure(figsize=(1, 1))
        figure.text(0.1, 0.5, label, fontweight="bold")
        with warnings.catch_warnings(action="error"):
            plot = render_plot("name", "", figure)
        return Image.open(io.BytesIO(plot.png)).tobytes(), plot.caption

    for first, second in ["批准", "あい", "가나"]:  # missing glyphs would render alike
        assert render_label(first)[0] != render_label(second)[0]
        assert not render_label(first)[1]
    assert not caplog.records


def test_init_finds_the_target_by_its_positive_label(loans, tmp_path):
    loans.assign(insured=np.resize(["yes", "no"], len(loans))).to_csv("plain.csv", index=False)
    invoke_fairveil("init", "plain.csv", "data.positive=рано", "data.sensitive=insured")
    assert load_study(tmp_path / "study.yaml").configurations[0].data.target == "срок"


def test_check_prints_any_text_in_an_ascii_locale(loans, tmp_path, monkeypatch):
    loans[3:].to_csv("plain.csv", index=False)
    invoke_fairveil("init", "plain.csv", "data.positive=рано", "data.sensitive=пол")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = run_fairveil(tmp_path, "check", "study.yaml")
    assert result.returncode == 0, result.stderr
