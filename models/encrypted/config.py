"""The hyperparameters of the `encrypted` method. Their defaults follow only public quantities.

With preconditioning, the number of steps decides a model's quality, and the number of passes
decides an encrypted fit's time. So the default takes few passes over batches of whole blocks.
"""

from dataclasses import replace
from math import ceil
from typing import Annotated, Literal

from pydantic import Field

from fairveil.core.errors import UserError, format_setting, select_hint
from fairveil.core.settings import Count, declare_parameters
from fairveil.models.ckks.parameters import SLOT_COUNT
from fairveil.models.config import AUTO, EncryptionOptions, MethodTags, PrivacyConfig
from fairveil.models.goals import ALL_TASKS, Task
from fairveil.models.quadratic.config import QuadraticConfig

MAX_FEATURE_COUNT = 1024
MIN_BATCH_SIZE = 64  # the sums over a smaller batch come close to revealing single rows
FULL_BATCH_EPOCH_COUNT = 20
MIN_MINIBATCH_STEP_COUNT = 24
MIN_OWNER_STEP_ROW_COUNT = 5_000


@declare_parameters
class EncryptedConfig(QuadraticConfig, PrivacyConfig):
    TASKS = ALL_TASKS

    encryption: Literal["ckks", "none"] = "ckks"
    workers: Count | None = None
    batch_size: Annotated[int, Field(ge=MIN_BATCH_SIZE)] | Literal["full"] = AUTO

    def get_method_tags(self) -> MethodTags:
        tags = super().get_method_tags()
        if self.encryption != "ckks":
            return tags
        return replace(tags, input_types=tags.input_types | {"ciphertext"})

    def needs_calibration(self) -> bool:
        return not self.fairness_weight

    def validate_task(self, task: Task) -> None:
        super().validate_task(task)
        if task != "binary" and self.penalty == "decisions":
            raise UserError(
                f"{format_setting('method.penalty')} is 'decisions', which compares rates of "
                "positive decisions, and so needs a target of two labels. Set it to 'weighted'."
            )

    def validate_shape(self, row_count: int, feature_count: int) -> None:
        if self.epochs == 0 and not self.precondition:
            raise UserError(
                "epochs=0 is the linear fit to the moments, and needs precondition to be true."
            )
        if feature_count > MAX_FEATURE_COUNT:
            hint = select_hint("List some columns in data.drop", "Drop some columns of X")
            raise UserError(
                f"the rows have {feature_count} features, and the encrypted head takes "
                f"{MAX_FEATURE_COUNT}. {hint}."
            )

    def get_encryption_options(
        self,
        row_count: int,
        feature_count: int,
        *,
        has_owners: bool = False,
        has_cluster_noise: bool = False,
    ) -> EncryptionOptions | None:
        if self.encryption != "ckks":
            return None
        batch_count = self.get_batch_count(row_count, has_owners=has_owners)
        # Under ε the rows stay whole, since their projection would depend on the exact moments.
        input_count = self.count_hidden_inputs(row_count, feature_count, is_noised=False)
        return EncryptionOptions(
            batch_count,
            self.get_epoch_count(
                batch_count, row_count if has_owners else None, has_cluster_noise=has_cluster_noise
            ),
            self.workers,
            needs_moments=bool(self.precondition or self.fairness_weight or self.has_bound),
            width=1 + (feature_count if self.epsilon or has_owners else input_count),
        )

    def get_batch_count(self, row_count: int, *, has_owners: bool = False) -> int:
        """Return the number of batches.

        The default is one batch under ε, where fixed batches only add noise, and for owners' files,
        where a block holds one owner's rows and is no sample of them all.
        """
        batch_size = self.batch_size
        if not batch_size and self._converges_quickly() and not (self.epsilon or has_owners):
            # One block, or as many as still leave one pass with enough steps.
            block_count = max(1, ceil(row_count / SLOT_COUNT) // MIN_MINIBATCH_STEP_COUNT)
            batch_size = SLOT_COUNT * block_count
        batch_count = ceil(row_count / batch_size) if isinstance(batch_size, int) else 1
        return max(1, min(batch_count, row_count // MIN_BATCH_SIZE))

    def get_epoch_count(
        self,
        batch_count: int,
        owner_row_count: int | None = None,
        *,
        has_cluster_noise: bool = False,
    ) -> int:
        """Return the number of epochs. `owner_row_count` is None unless the rows are owners'."""
        if self.epochs is not AUTO:
            return self.epochs
        if not self._converges_quickly():
            return FULL_BATCH_EPOCH_COUNT
        if self.epsilon or has_cluster_noise:
            return 0  # a step has the noise of the worst row, and adds nothing to the linear fit
        if owner_row_count is not None and owner_row_count < MIN_OWNER_STEP_ROW_COUNT:
            return 0  # steps overfit few rows, and there may be no held-out rows to show that
        if batch_count > 1:
            return ceil(MIN_MINIBATCH_STEP_COUNT / batch_count)
        return FULL_BATCH_EPOCH_COUNT

    def _converges_quickly(self) -> bool:
        return self.precondition and self.optimizer == "adam"
