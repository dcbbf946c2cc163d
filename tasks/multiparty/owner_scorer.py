"""Measure a trial's models on rows that their owners hold out, in one round with each owner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np

from fairveil.core.system.atomic import write_atomic
from fairveil.models.data import EncodedDataset, Predictor
from fairveil.models.fairness.decision_rule import DecisionRule, ThresholdedPredictor
from fairveil.models.fairness.scorer import ScoredPredictors
from fairveil.models.nn.network import Network
from fairveil.models.privacy.cluster_noise import RowPart
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.privacy.row_sums import RowSums
from fairveil.tasks.evaluation.holdout import HoldoutReleases
from fairveil.tasks.evaluation.measurement import Measurement
from fairveil.tasks.multiparty.count_client import CountClient, Selection
from fairveil.tasks.multiparty.counted_columns import (
    NoisedSums,
    decode_counts,
    decode_measurement,
    validate_group_sizes,
)
from fairveil.tasks.multiparty.row_files import TRAINING_CONTENTS, RowFile
from fairveil.tasks.multiparty.scoring_requests import CandidateModels

CANDIDATES_FILE = "candidates.safetensors"


class ScoresPendingError(Exception):
    """The trial has stored its candidates, and can resume once the owners have scored them."""


@dataclass(frozen=True)
class OwnerScorer:
    """The `Holdout` of owners' files. A resumed trial replays its stored candidates and counts."""

    client: CountClient
    files: Sequence[RowFile]
    recorder: StepRecorder
    group_names: Sequence[str]
    test_rows: EncodedDataset  # empty, since the owners keep them

    is_interactive = False

    @property
    def group_count(self) -> int:
        return len(self.group_names)

    def count_decisions(
        self, predictors: Sequence[Predictor], rule: DecisionRule, sums: RowSums
    ) -> ScoredPredictors:
        """Store the candidates for the owners to score, and count their validation decisions.

        Raises:
            ScoresPendingError: If an owner's scores are missing.
        """
        if not self._candidates_path.exists():
            networks = cast(Sequence[Network], predictors)
            candidates = CandidateModels.from_networks(networks, rule.raw_threshold)
            write_atomic(self._candidates_path, candidates.content)
        selection, networks = self._select("validation"), self._candidates.networks
        totals, std = self._load_or_count(
            lambda: self.client.count_decisions(selection, range(len(networks)), mechanism=sums)
        )
        return ScoredPredictors(networks, decode_counts(totals, std), std)

    def measure_test_rows(
        self, predictor: ThresholdedPredictor, releases: HoldoutReleases
    ) -> Measurement:
        """Decrypt only the chosen candidate's counts, and the histogram of its scores."""
        selection, networks = self._select("test"), self._candidates.networks
        is_single = len(networks) == 1
        index = 0 if is_single else networks.index(cast(Network, predictor.base))
        # Scores in format 2 have no histograms.
        has_scores = is_single or all(file.histogram_counts for file in selection.files)
        decisions = self._load_or_count(
            lambda: self.client.count_decisions(
                selection, [index], has_scores=has_scores, mechanism=releases.test
            )
        )
        scores = None
        if is_single:
            scores = self._load_or_count(
                lambda: self.client.count_scores(selection, releases.scores)
            )
        elif has_scores:
            scores = self._load_or_count(
                lambda: self.client.count_pooled_scores(selection, index, releases.scores)
            )
        measurement = decode_measurement(decisions, scores)
        validate_group_sizes(measurement, self.group_names, "the test rows")
        return measurement

    @property
    def _candidates_path(self) -> Path:
        return cast(Path, self.recorder.directory) / CANDIDATES_FILE

    @cached_property
    def _candidates(self) -> CandidateModels:
        return CandidateModels(self._candidates_path.read_bytes())

    def _select(self, part: RowPart) -> Selection:
        """Select `part` of the owners' scores. Raise `ScoresPendingError` if any are missing."""
        digest = self._candidates.digest
        answers = {file.index_id: file for file in self.files if digest in file.column_sets}
        owners = [
            file
            for file in self.files
            if file.content in TRAINING_CONTENTS and file.count_rows("test")
        ]
        if pending := [file.name for file in owners if file.index_id not in answers]:
            message = f"waiting for the scores of the owner of {', '.join(pending)}"
            score_files = (file for file in self.files if file.content == "scores")
            if stale := [file.name for file in score_files if digest not in file.column_sets]:
                message += f" ({', '.join(stale)} answered another request)"
            raise ScoresPendingError(message)
        return Selection([answers[file.index_id] for file in owners], digest, part)

    def _load_or_count(self, count: Callable[[], NoisedSums]) -> NoisedSums:
        sums, std = self.recorder.load_or_compute(lambda: list(map(np.asarray, count())))
        return NoisedSums(sums, float(std))
