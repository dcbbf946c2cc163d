"""The rows of a data set as its files have them, before a filter leaves any out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class FileRows:
    """The layout of a data set's rows in its files, before any filter.

    The main file's rows come first, then those of a pretraining file, then those of a test file.
    Every field but `is_included` is public under ε.
    """

    is_included: np.ndarray  # False for a row that `data.groups` or `drop_incomplete` leaves out
    has_filter: bool = False  # whether the study sets such a key, even if it excludes no row
    subject_ids: np.ndarray | None = None  # from `data.subject_id`: equal for one person's rows
    pretrain_row_count: int = 0
    test_row_count: int = 0
    times: np.ndarray | None = None  # from `data.time_column`

    def __len__(self) -> int:
        return len(self.is_included)

    @cached_property
    def representatives(self) -> np.ndarray:
        """The index of the row that represents each row's person."""
        positions = np.arange(len(self))
        if self.subject_ids is None:
            return positions
        return self.find_representatives(self.subject_ids, positions)

    def get_file_ids(self) -> np.ndarray:
        """Return 0, 1 or 2 for each row of the main, the pretraining or the test file."""
        sizes = [self.pretrain_row_count, self.test_row_count]
        return np.repeat(np.arange(3), [len(self) - sum(sizes), *sizes])

    def find_representatives(self, person_ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the row that represents each row's person: their first in their last file.

        `person_ids` and `positions` describe the same rows, and the result indexes those arrays.
        """
        order = np.argsort(-self.get_file_ids()[positions], kind="stable")
        first = pd.Series(order, order).groupby(person_ids[order]).transform("first")
        return first.sort_index().to_numpy()

    def list_people_by_file(self) -> list[np.ndarray]:
        """List the indices of the rows that represent a person, for each of the three files.

        The files are the main, the pretraining and the test file, in that order.
        """
        people = np.flatnonzero(self.representatives == np.arange(len(self)))
        file_ids = self.get_file_ids()[people]
        return [people[file_ids == file_id] for file_id in range(3)]

    def sort_latest_first(self, people: np.ndarray) -> np.ndarray:
        """Sort the rows that represent `people` by each person's last time. Ties keep their order.

        Without times, `people` is returned unchanged.
        """
        if self.times is None:
            return people
        last_times = pd.Series(self.times).groupby(self.representatives).transform("max").to_numpy()
        return people[np.argsort(-last_times[people], kind="stable")]
