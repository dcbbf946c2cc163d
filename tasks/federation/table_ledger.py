"""The ε that a user's tables have spent in federated studies, kept outside any output directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from platformdirs import user_state_path
from pydantic import BaseModel, ValidationError

from fairveil.core.errors import UserError
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import normalize_label, normalize_labels
from fairveil.core.system.atomic import PRIVATE_MODE, write_atomic
from fairveil.tasks.io.tables import read_table_file

SKETCH_SIZE, MIN_COMPARED_COUNT, MIN_OVERLAP = 512, 16, 0.5
_TOLERANCE = 1e-6  # of the accountant's root finding


class TableIdentity(BaseModel, frozen=True):
    """A table's path and hashes, from which `matches` detects another file of the same people."""

    path: str
    digest: int  # of all rows, in any order
    sketch: tuple[int, ...]  # the smallest hashes of the rows that occur once

    @classmethod
    def compute(cls, path: Path, options: ParserOptions) -> Self:
        """Hash the values of the file at `path` as written, so that no study key affects them."""
        options = options.model_copy(update={"check_rows": False})
        table = read_table_file(path, options, lambda _: False).table
        columns = {
            name: normalize_labels(table[name]) for name in sorted(table, key=normalize_label)
        }
        hashes = pd.util.hash_pandas_object(pd.DataFrame(columns), index=False).to_numpy()
        distinct, counts = np.unique(hashes, return_counts=True)
        sketch = distinct[counts == 1][:SKETCH_SIZE].tolist()
        return cls(path=str(path.resolve()), digest=int(hashes.sum()), sketch=sketch)

    def matches(self, other: Self) -> bool:
        """Tell whether `other` has this path, or either table holds half of the other's rows."""
        if self.path == other.path or self.digest == other.digest:
            return True
        # Below the smaller cutoff, each sketch is a complete sample of its table.
        sketches = self.sketch, other.sketch
        cutoff = min(sketch[-1] if len(sketch) == SKETCH_SIZE else 2**64 for sketch in sketches)
        first, second = ({value for value in sketch if value <= cutoff} for sketch in sketches)
        count = min(len(first), len(second))
        return count >= MIN_COMPARED_COUNT and len(first & second) >= MIN_OVERLAP * count


class Charge(BaseModel, frozen=True):
    format: int = 1
    study: str
    date: str
    epsilon: float
    delta: float
    table: TableIdentity


class TableLedger:
    """One study's account in the ledger of the user's state directory.

    The studies' ε are summed, since a host may choose one study by the results of another.

    Args:
        account: A name that the site has drawn for this study.
        study: The study's name.
        table: The site's table.
        max_epsilon: The limit on the total of all studies of that table.
        delta: The δ of this study's ε.
    """

    def __init__(
        self, account: str, study: str, table: TableIdentity, max_epsilon: float, delta: float
    ) -> None:
        self.directory = user_state_path("fairveil") / "sites"
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path = self.directory / f"{account}.json"
        self._study, self._table, self.max_epsilon, self.delta = study, table, max_epsilon, delta

    def list_earlier_charges(self) -> list[Charge]:
        """List the charges of the other studies of this table."""
        paths = (path for path in sorted(self.directory.glob("*.json")) if path != self._path)
        return [charge for charge in map(_read_charge, paths) if charge.table.matches(self._table)]

    def validate_cost(self, epsilon: float) -> None:
        """Raise `UserError` if a study that costs `epsilon` would take the table past its limit."""
        earlier = self.list_earlier_charges()
        spent = sum(charge.epsilon for charge in earlier)
        if spent + epsilon <= self.max_epsilon + _TOLERANCE:
            return
        history = f", and {len(earlier)} earlier study(s) of this table spent {spent:.3g}"
        raise UserError(
            f"the study costs ε = {epsilon:.3g} in total{history if earlier else ''}. That is past "
            f"--max-epsilon {self.max_epsilon:g}. Ask the host for fewer trials or a smaller "
            "method.epsilon."
        )

    def covers(self, epsilon: float) -> bool:
        """Tell whether this study has been charged at least `epsilon`."""
        return self._path.exists() and _read_charge(self._path).epsilon + _TOLERANCE >= epsilon

    def charge(self, epsilon: float) -> None:
        """Raise this study's charge to `epsilon`. It is never lowered.

        Raises:
            UserError: If that would take the table past its limit.
        """
        with self._lock():
            if self.covers(epsilon):
                return
            self.validate_cost(epsilon)
            charge = Charge(
                study=self._study,
                date=date.today().isoformat(),
                epsilon=epsilon,
                delta=self.delta,
                table=self._table,
            )
            write_atomic(self._path, charge.model_dump_json().encode(), mode=PRIVATE_MODE)

    def record_round(self, number: int, digest: bytes) -> None:
        """Note that the request with this `digest` is about to be sent as round `number`.

        Raises:
            UserError: If a later round, or this one with another digest, was already sent. That
                happens if the output directory is a copy, or was restored from a backup.
        """
        record = number.to_bytes(8) + digest
        descriptor = os.open(self._path.with_suffix(".round"), os.O_RDWR | os.O_CREAT, PRIVATE_MODE)
        with open(descriptor, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if (last := file.read()) != record and last[:8] >= record[:8]:
                raise UserError(
                    "the output directory is an older copy: this site has already sent round "
                    f"{int.from_bytes(last[:8])}, and would release it again. Resume from the "
                    "newest copy, or start a new study."
                )
            os.pwrite(descriptor, record, 0)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with (self.directory / ".lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _read_charge(path: Path) -> Charge:
    try:
        return Charge.model_validate_json(path.read_bytes())
    except ValidationError:
        raise UserError(
            f"{path} is damaged, so the ε spent so far is unknown. Restore it."
        ) from None
