"""The built-in methods, by `method.kind`. An estimator is imported only when a trial needs it."""

from typing import NamedTuple

from fairveil.models.boosting.config import BoostingConfig
from fairveil.models.config import ExistingConfig, MethodConfig
from fairveil.models.encrypted.config import EncryptedConfig
from fairveil.models.laftr.config import LAFTRConfig
from fairveil.models.logistic.config import LogisticConfig
from fairveil.models.postprocess.config import PostprocessConfig
from fairveil.models.vision.config import FinetuneConfig


class BuiltinMethod(NamedTuple):
    config_class: type[MethodConfig]
    estimator_path: str


METHODS = {
    "boosting": BuiltinMethod(
        BoostingConfig, "fairveil.models.boosting.estimator:BoostingEstimator"
    ),
    "encrypted": BuiltinMethod(
        EncryptedConfig, "fairveil.models.encrypted.estimator:EncryptedEstimator"
    ),
    "existing": BuiltinMethod(ExistingConfig, ""),  # an existing model is only evaluated
    "laftr": BuiltinMethod(LAFTRConfig, "fairveil.models.laftr.estimator:LAFTREstimator"),
    "finetune": BuiltinMethod(FinetuneConfig, "fairveil:FinetuneClassifier"),
    "logistic": BuiltinMethod(LogisticConfig, "fairveil.models.logistic.estimator:LinearEstimator"),
    "postprocess": BuiltinMethod(
        PostprocessConfig, "fairveil.models.postprocess.estimator:ScoreEstimator"
    ),
}
