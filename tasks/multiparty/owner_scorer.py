"""Measure a trial's models on rows that their owners hold out, in one round with each owner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from fairveil.models.data import Predictor
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.one_round_search import ScoredPredictors
from fairveil.models.nn.network import Network
from fairveil.models.privacy.cluster_noise import RowPart
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.system.atomic import write_atomic
from fairveil.tasks.evaluation.holdout import HoldoutMechanisms
from fairveil.tasks.evaluation.scoring import Measurement
from fairveil.tasks.multiparty.count_client import CountClient, Selection
from fairveil.tasks.multiparty.counted_columns import NoisedSums, decode_counts, decode_measurement
from fairveil.tasks.multiparty.row_files import RowFile
from fairveil.tasks.multiparty.scoring_requests import CandidateModels

CANDIDATES_FILE = "candidates.safetensors"


class ScoresPendingError(Exception):
    """The trial has stored its candidates, and goes on once these owners have scored them."""


@dataclass
class OwnerScorer:
    """A `BatchScorer`. A resumed trial replays its stored candidates and counts."""

    client: CountClient
    files: Sequence[RowFile]
    recorder: StepRecorder

    def __post_init__(self) -> None:
        self.group_count = self.client.group_count

    def score_validation_rows(
        self,
        predictors: Sequence[Predictor],
        rule: DecisionRule,
        mechanism: GaussianMechanism | None,
    ) -> ScoredPredictors:
        """Raises `ScoresPendingError` until every owner's scores are among the files."""
        if not (path := cast(Path, self.recorder.directory) / CANDIDATES_FILE).exists():
            networks = cast(Sequence[Network], predictors)
            write_atomic(path, CandidateModels.from_networks(networks, rule.raw_threshold).content)
        self._candidates = CandidateModels(path.read_bytes())
        selection, networks = self._select("validation"), self._candidates.networks
        sums, std = self._replay(
            lambda: self.client.count_decisions(
                selection, range(len(networks)), mechanism=mechanism
            )
        )
        return ScoredPredictors(networks, decode_counts(sums, std), std)

    def measure_test_rows(self, predictor: Predictor, mechanisms: HoldoutMechanisms) -> Measurement:
        """Only this candidate's counts are decrypted. A lone one has its scores counted too."""
        selection, networks = self._select("test"), self._candidates.networks
        has_scores = len(networks) == 1
        index = 0 if has_scores else networks.index(cast(Network, predictor))
        decisions = self._replay(
            lambda: self.client.count_decisions(
                selection, [index], has_scores=has_scores, mechanism=mechanisms.test
            )
        )
        scores = None
        if has_scores:
            scores = self._replay(lambda: self.client.count_scores(selection, mechanisms.scores))
        return decode_measurement(decisions, scores)

    def _select(self, part: RowPart) -> Selection:
        digest = self._candidates.digest
        answers = {file.index_id: file for file in self.files if digest in file.column_sets}
        owners = [file for file in self.files if file.content == "rows" and file.count_rows("test")]
        if pending := [file.name for file in owners if file.index_id not in answers]:
            stale = [
                f.name for f in self.files if f.content == "scores" and digest not in f.column_sets
            ]
            raise ScoresPendingError(
                f"waiting for the scores of the owner of {', '.join(pending)}"
                + f" ({', '.join(stale)} answered another request)" * bool(stale)
            )
        return Selection([answers[file.index_id] for file in owners], digest, part)

    def _replay(self, count: Callable[[], NoisedSums]) -> NoisedSums:
        sums, std = self.recorder.load_or_compute(lambda: list(map(np.asarray, count())))
        return NoisedSums(sums, float(std))
