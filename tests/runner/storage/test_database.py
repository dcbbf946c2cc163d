"""A kill while MLflow's database is created, and the files that such a kill has left."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import sqlalchemy
from mlflow import MlflowClient

from fairveil.core.errors import UserError
from fairveil.runner.storage.database import get_database_uri
from fairveil.runner.storage.tracker import MlflowTracker
from tests.support.commands import run_fairveil

KILLED_RUN = """
import os, signal, sys
import sqlalchemy
from fairveil.runner.storage.tracker import MlflowTracker

def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def kill_in_migration(connection, cursor, statement, *_):
    if sys.argv[1] == "migration" and "CREATE TABLE _alembic_tmp_runs" in statement:
        kill()

os.replace = kill
MlflowTracker("loans", None)
"""


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def execute_sql(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def read_schema(path):
    """Return the lines of each definition, sorted, since Alembic orders constraints arbitrarily."""
    with closing(sqlite3.connect(path)) as database:
        definitions = database.execute("SELECT name, sql FROM sqlite_master WHERE sql NOT NULL")
        return {name: sorted(sql.replace(",", " ").split()) for name, sql in definitions}


def assert_study_is_recorded(uri):
    MlflowTracker("loans", None)
    client = MlflowClient(uri)
    client.create_run(client.get_experiment_by_name("loans").experiment_id)


def interrupt_mlflow(path, statement_text):
    """Let MLflow create the database at `path`, and stop it after one of its statements."""

    def interrupt(connection, cursor, statement, *_):
        if statement_text in statement:
            raise KeyboardInterrupt

    sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            MlflowClient(f"sqlite:///{path}")
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "after_cursor_execute", interrupt)


@pytest.mark.parametrize("moment", ["migration", "rename"])
def test_kill_leaves_no_database(tmp_path, moment):
    assert subprocess.run([sys.executable, "-c", KILLED_RUN, moment]).returncode == -signal.SIGKILL
    assert not (tmp_path / "mlflow.db").exists()
    assert_study_is_recorded(get_database_uri(tmp_path))
    assert set(os.listdir(tmp_path)) <= {"mlflow.db", "mlflow.db.lock"}


def test_schema_equals_that_of_a_database_that_mlflow_creates(tmp_path):
    MlflowTracker("loans", None)
    MlflowClient(f"sqlite:///{tmp_path}/expected.db")
    assert read_schema(tmp_path / "mlflow.db") == read_schema(tmp_path / "expected.db")


@pytest.mark.parametrize(
    "statement_text",
    ["CREATE TABLE experiments", "CREATE TABLE _alembic_tmp_runs", "CREATE TABLE workspaces"],
)
def test_half_created_database_is_repaired(tmp_path, statement_text):
    interrupt_mlflow(tmp_path / "half.db", statement_text)
    (tmp_path / "mlflow.db").write_bytes((tmp_path / "half.db").read_bytes())
    execute_sql(tmp_path / "mlflow.db", "CREATE TABLE IF NOT EXISTS _alembic_tmp_runs (id)")
    assert_study_is_recorded(get_database_uri(tmp_path))
    assert "_alembic_tmp_runs" not in read_schema(tmp_path / "mlflow.db")


def test_database_in_the_tracking_uri_is_created_with_its_directory(tmp_path, monkeypatch):
    uri = f"sqlite:///{tmp_path}/stores/runs.db?timeout=30"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert_study_is_recorded(uri)
    assert os.listdir(tmp_path) == ["stores"]
    assert set(os.listdir(tmp_path / "stores")) <= {"runs.db", "runs.db.lock"}


def test_damaged_database_with_data_is_refused_and_kept(tmp_path):
    path = tmp_path / "mlflow.db"
    interrupt_mlflow(tmp_path / "half.db", "CREATE TABLE _alembic_tmp_runs")
    path.write_bytes((tmp_path / "half.db").read_bytes())
    execute_sql(
        path,
        "CREATE TABLE IF NOT EXISTS _alembic_tmp_runs (id);"
        "INSERT INTO experiments (name, lifecycle_stage) VALUES ('earlier', 'active')",
    )
    with pytest.raises(UserError, match=r"_alembic_tmp_runs already exists.*move it away"):
        MlflowTracker("loans", None)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT name FROM experiments").fetchall() == [("earlier",)]


def test_tables_of_another_application_are_kept(tmp_path):
    execute_sql(tmp_path / "mlflow.db", "CREATE TABLE invoices (id)")
    assert_study_is_recorded(get_database_uri(tmp_path))
    assert "invoices" in read_schema(tmp_path / "mlflow.db")


def test_file_that_is_no_database_ends_ui_with_exit_code_2(tmp_path):
    (tmp_path / "mlflow.db").write_text("These are notes, and not a database.")
    result = run_fairveil(tmp_path, "ui", "--port", 0)
    assert (result.returncode, result.stdout) == (2, "")
    assert "mlflow.db: file is not a database" in result.stderr
    assert (tmp_path / "mlflow.db").read_text() == "These are notes, and not a database."
