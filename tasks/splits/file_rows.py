"""The rows of a data set as its files have them, before a filter leaves any out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class FileRows:
    """The main file's rows come first, then those of a pretraining file, then of a test file.

    Everything here but `is_included` is public under ε.
    """

    is_included: np.ndarray  # False for a row that `data.groups` or `drop_incomplete` leaves out
    has_filter: bool = False  # the study has such a key, whether or not it leaves a row out
    subject_ids: np.ndarray | None = None  # from `data.subject_id`: equal for one person's rows
    pretrain_row_count: int = 0
    test_row_count: int = 0

    def __len__(self) -> int:
        return len(self.is_included)

    @cached_property
    def leaders(self) -> np.ndarray:
        """For each row, the position of the row that stands for its person."""
        positions = np.arange(len(self))
        if self.subject_ids is None:
            return positions
        return self.find_leaders(self.subject_ids, positions)

    def get_file_ids(self) -> np.ndarray:
        """Return 0, 1 or 2 for each row of the main, the pretraining or the test file."""
        sizes = [self.pretrain_row_count, self.test_row_count]
        return np.repeat(np.arange(3), [len(self) - sum(sizes), *sizes])

    def find_leaders(self, person_ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Find each person's first row in the last file that has one.

        `person_ids` and `positions` describe the same rows, and the result indexes them.
        """
        order = np.argsort(-self.get_file_ids()[positions], kind="stable")
        first = pd.Series(order, order).groupby(person_ids[order]).transform("first")
        return first.sort_index().to_numpy()

    def list_people_by_file(self) -> list[np.ndarray]:
        """List the leaders' positions in the main, the pretraining and the test file."""
        people = np.flatnonzero(self.leaders == np.arange(len(self)))
        file_ids = self.get_file_ids()[people]
        return [people[file_ids == file_id] for file_id in range(3)]
