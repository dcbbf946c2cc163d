"""Create MLflow's SQLite database atomically.

MLflow creates a database by running all its migrations on the file, in many transactions. A kill
between two of them leaves a file that MLflow can neither use nor complete.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path

import sqlalchemy
from alembic.util import CommandError
from filelock import FileLock

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import write_atomic

_TABLES_FILLED_BY_MIGRATIONS = {"alembic_version", "workspaces", "_alembic_tmp_workspaces"}


def get_database_uri(directory: Path) -> str:
    """Return the URI of the default MLflow store of `directory`."""
    return f"sqlite:///{(directory / 'mlflow.db').resolve()}"


@contextmanager
def prepare_database(uri: str) -> Iterator[None]:
    """Create the SQLite database at `uri` if necessary, and lock it while the caller opens it.

    A database whose creation was interrupted holds no data, and is created again. Other kinds of
    store are left to MLflow.

    Raises:
        UserError: If a database error occurs, here or in the caller's `with` block.
    """
    path = _get_sqlite_path(uri)
    try:
        with ExitStack() as stack:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                if os.access(path.parent, os.W_OK):
                    stack.enter_context(FileLock(f"{path}.lock"))
                    _create_if_unused(path)
            yield
    except (sqlite3.Error, sqlalchemy.exc.SQLAlchemyError, CommandError) as error:
        cause = getattr(error, "orig", error)
        if not path:
            raise UserError(f"cannot open the store in MLFLOW_TRACKING_URI: {cause}") from None
        raise UserError(
            f"cannot open the MLflow store {path}: {cause}. If the file is damaged, restore a "
            "backup of it or move it away. Running a study again with the same --out then "
            "records its stored results in a new store."
        ) from None


def _get_sqlite_path(uri: str) -> Path | None:
    if not uri.startswith("sqlite:///"):
        return None
    name = sqlalchemy.make_url(uri).database
    is_file = name and not name.startswith((":memory:", "file:"))
    return Path(str(name)).resolve() if is_file else None


def _create_if_unused(path: Path) -> None:
    if not path.exists():
        # SQLite would apply the journal of a deleted database to the new one.
        for suffix in ("journal", "wal"):
            Path(f"{path}-{suffix}").unlink(missing_ok=True)
        write_atomic(path, _build_empty_database(), mode=0o644)
        return
    with closing(sqlite3.connect(path, timeout=60)) as database:
        if _is_unused(database):
            with closing(sqlite3.connect(":memory:")) as empty_database:
                empty_database.deserialize(_build_empty_database())
                empty_database.backup(database)  # one transaction, which keeps the file's mode


def _is_unused(database: sqlite3.Connection) -> bool:
    """Return whether `database` has no tables, or MLflow's tables with no data in them."""
    query = "SELECT name FROM sqlite_master WHERE type = 'table'"
    tables = {name for (name,) in database.execute(query)}
    if tables and tables.isdisjoint({"experiments", "runs"}):
        return False
    return not any(
        database.execute(f"SELECT 1 FROM [{table}] LIMIT 1").fetchone()
        for table in tables - _TABLES_FILLED_BY_MIGRATIONS
    )


@cache
def _build_empty_database() -> bytes:
    """Return the content of a new database. In memory, the migrations never wait for the disk."""
    from mlflow.store.db.utils import _initialize_tables

    with closing(sqlite3.connect(":memory:")) as database:
        _initialize_tables(sqlalchemy.create_engine("sqlite://", creator=lambda: database))
        return database.serialize()
