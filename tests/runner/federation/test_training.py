"""Sites get the model of their pooled rows, whatever each of them lacks."""

from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score

from fairveil.core.errors import UserError
from fairveil.models.laftr import quantization
from fairveil.runner.analysis.selection import list_recommendations
from fairveil.runner.federation import site
from fairveil.tasks.artifacts.saved_model import load_model
from tests.support import outcomes
from tests.support.sites import DECLARED, SITES, create_study, generate_site_tables


def read_models(directory):
    """Read the models' files, except MLflow's, which has the time and a random name."""
    paths = (path for path in directory.glob("models/*/*") if path.name != "MLmodel")
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def predict(directory, table, index=0):
    model = load_model(directory / f"models/trial-{index:04d}")
    return model.predictor.predict(model.encode(model.normalize_frame(table, "X"), "X"))


def test_grid_gives_every_site_the_same_models_and_true_figures(federation):
    tables, fresh_tables = generate_site_tables(12_000), generate_site_tables(20_000, seed=9)
    for sample in (tables, fresh_tables):
        sample["north"] = sample["north"].query("group == 'A' and sector != 'retail'")
    # Another site spells, orders and names its columns in its own way.
    east = tables["east"].assign(group=lambda rows: rows.group.str.lower(), ward=7)
    tables["east"] = east.rename(columns=str.upper).iloc[:, ::-1]
    method = {"kind": "laftr", "epsilon": 4, "epochs": 6, "fairness_weight": 0}
    grid = [{"method.max_gap": [None, 0.1]}, {"method.kind": ["encrypted"], "method.epochs": [0]}]
    results = federation.run(create_study(method=method, grid=grid, explain=True), tables)

    first = federation.directory / "north"
    assert len(read_models(first)) == 3 * 4
    for name in SITES[1:]:
        assert read_models(federation.directory / name) == read_models(first)
        tables = [
            results[key].trial_table.filter(regex="^(?!.*(seconds|_gb))") for key in (name, "north")
        ]
        pd.testing.assert_frame_equal(*tables)
    fresh = pd.concat(fresh_tables.values(), ignore_index=True)
    for trial, output in results["south"].finished:
        decisions, scores = predict(first, fresh, trial.index)
        labels = fresh.approved == "yes"
        assert accuracy_score(labels, decisions) > 0.74
        assert output.metrics["accuracy"] == pytest.approx(
            accuracy_score(labels, decisions), abs=0.03
        )
        assert output.metrics["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=0.03)
        assert output.metrics["epsilon_spent"] <= 4
        assert output.explanation
    rates = pd.Series(predict(first, fresh, 1).decisions).groupby(fresh.group).mean()
    assert np.ptp(rates) < 0.12
    assert "ward" not in load_model(first / "models/trial-0000").metadata.input_columns

    assert "differential privacy" not in " ".join(list_recommendations(results["south"])[0].costs)

    own = pd.read_csv(first / "site-only/groups.csv").query("configuration.str.contains('0.1')")
    assert own["group"].tolist() == ["A", "B"]
    assert own["accuracy"].isna().tolist() == [False, True]


@pytest.mark.parametrize("task", outcomes.DATA)
def test_sites_train_on_classes_or_an_amount_that_one_of_them_partly_lacks(federation, task):
    tables = {
        name: outcomes.add_outcome(table, task, seed)
        for seed, (name, table) in enumerate(generate_site_tables(15_000).items())
    }
    north = tables["north"]
    tables["north"] = north[north.outcome < ("C" if task == "multiclass" else 8_000)]
    grid = [
        {"method.kind": ["laftr"], "method.epochs": [8]},
        {"method.kind": ["encrypted"], "method.max_gap": [0.15]},
    ]
    data, method = outcomes.DATA[task] | {"positive": None}, {"epsilon": 8, "fairness_weight": 0}
    results = federation.run(create_study(data, method=method, grid=grid, explain=True), tables)

    first, pooled = federation.directory / "north", pd.concat(tables.values(), ignore_index=True)
    assert read_models(federation.directory / "east") == read_models(first)
    assert len(results["south"].finished) == 2
    for trial, output in results["south"].finished:
        model = load_model(first / f"models/trial-{trial.index:04d}")
        predicted = model.format_predictions(predict(first, pooled, trial.index)).prediction
        name, score = ("r2", r2_score) if task == "regression" else ("accuracy", accuracy_score)
        assert score(pooled.outcome, predicted) > 0.45
        assert output.metrics[name] == pytest.approx(score(pooled.outcome, predicted), abs=0.07)
        assert output.metrics["epsilon_spent"] <= 8


def test_sites_fit_the_model_of_their_pooled_rows(federation):
    """At a huge ε, the linear fit is that of least squares on all the rows."""
    tables = generate_site_tables(9000)
    method = {"kind": "encrypted", "epsilon": 20, "fairness_weight": 0}
    data = DECLARED | {"segments": 1, "test_share": 0.02, "validation_share": 0.02}
    federation.run(create_study(data, method=method), tables)
    pooled = pd.concat(tables.values())
    x = pd.get_dummies(pooled.drop(columns=["group", "approved"]), dtype=float).assign(one=1.0)
    x["income"] = x["income"].clip(upper=120_000)
    expected = x @ np.linalg.lstsq(x, pooled.approved == "yes")[0] > 0.5
    assert np.mean(predict(federation.directory / "north", pooled).decisions == expected) > 0.96


@pytest.mark.parametrize(
    ("data", "group_names"),
    [
        ({"sensitive": "age >= 45", "positive": ["yes"]}, ("age < 45", "age >= 45")),
        (
            {"sensitive": ["group", "sector"], "groups": {"sector": {"x": "care", "y": "*"}}},
            ("A × x", "A × y", "B × x", "B × y"),
        ),
        ({"sensitive": "sector", "groups": ["retail", "office"]}, ("office", "retail")),
    ],
)
def test_groups_come_from_the_study_where_a_site_lacks_one(federation, data, group_names):
    results = federation.run(create_study(DECLARED | data), generate_site_tables())
    assert {result.trials[0].dataset.group_names for result in results.values()} == {group_names}
    assert results["north"].finished[0][1].metrics["accuracy"] > 0.65


def test_sites_may_name_people_and_copies_in_their_own_ways(federation):
    tables = generate_site_tables()
    visits = pd.concat([tables["north"].rename_axis("patient").reset_index()] * 3)
    federation.start_host(create_study(DECLARED))
    futures = {
        "north": federation.start_site("north", visits, settings={"subject_id": "patient"}),
        "south": federation.start_site("south", tables["south"], settings={"copies": True}),
        "east": federation.start_site("east", tables["east"]),
    }
    dataset = federation.wait_for_sites(futures)["east"].trials[0].dataset
    assert dataset.train_count + dataset.validation_count + dataset.test_count == 6000


def test_sites_publish_the_same_representation_from_a_sample_of_their_rows(federation, monkeypatch):
    monkeypatch.setattr(quantization, "_SAMPLE_SIZE", 2_000)
    monkeypatch.setattr(quantization, "_SAMPLE_SIZE_PER_NOISE_STD", 1)
    monkeypatch.setattr(site, "agree_on_model", lambda files, *_, **__: files)
    method = {"kind": "laftr", "epsilon": 30, "epochs": 2, "max_leak_auc": 0.62}
    results = federation.run(create_study(DECLARED, method=method), generate_site_tables())
    assert 0.5 < results["north"].finished[0][1].metrics["leak_auc"] <= 0.7
    assert read_models(federation.directory / "north") == read_models(federation.directory / "east")


def test_a_column_of_scores_is_made_fair_across_sites(federation):
    tables = {
        name: rows.assign(risk=(rows.income / 90_000).clip(0, 1))
        for name, rows in generate_site_tables().items()
    }
    method = {"kind": "postprocess", "epsilon": 8, "max_gap": 0.12}
    study = create_study(DECLARED | {"baseline_score": "risk"}, method=method)
    results = federation.run(study, tables)["east"]
    adjusted, existing = (output.metrics["dp_gap"] for _, output in results.finished)
    assert adjusted < 0.15 < existing


@pytest.mark.parametrize("error", [1e-6, 0.1])
def test_first_sites_model_settles_rounding_and_nothing_more(federation, monkeypatch, error):
    agree = site.agree_on_model

    def round_differently(files, lockstep, *, is_first_site):
        if not is_first_site:
            directory = Path(mkdtemp(dir=federation.directory))
            for name, content in files.items():
                (directory / name).write_bytes(content)
            model = load_model(directory)
            first_layer = model.network.encoder[0]
            first_layer.weight.data *= -(1 + error)  # the sign is lost in the square
            first_layer.bias.data *= -1
            files = files | replace(model, raw_predictor=model.network).serialize()[0]
        return agree(files, lockstep, is_first_site=is_first_site)

    monkeypatch.setattr(site, "agree_on_model", round_differently)
    if error > 0.01:
        with pytest.raises(UserError, match="differs from this site's by more than rounding"):
            federation.run(create_study(DECLARED), generate_site_tables())
    else:
        federation.run(create_study(DECLARED), generate_site_tables())
        north, south = (read_models(federation.directory / name) for name in SITES[:2])
        assert north == south
