"""Train private, fair and explained models, and measure what each costs. See docs/api.md.

Each name is imported on first use, so importing the package loads no library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fairveil.core.errors import UserError as StudyError  # noqa: F401
    from fairveil.core.settings import declare_parameters as declare_parameters
    from fairveil.models.boosting.estimator import BoostingClassifier as BoostingClassifier
    from fairveil.models.boosting.estimator import BoostingRegressor as BoostingRegressor
    from fairveil.models.classifier import FairClassifier as FairClassifier
    from fairveil.models.config import PrivacyConfig as PrivacyConfig
    from fairveil.models.data import Predictions as Predictions
    from fairveil.models.dp_sgd import OpacusClassifier as OpacusClassifier
    from fairveil.models.encrypted.estimator import EncryptedClassifier as EncryptedClassifier
    from fairveil.models.encrypted.estimator import EncryptedRegressor as EncryptedRegressor
    from fairveil.models.fitting import FitContext as FitContext
    from fairveil.models.fitting import FitResult as FitResult
    from fairveil.models.laftr.estimator import LAFTRClassifier as LAFTRClassifier
    from fairveil.models.laftr.estimator import LAFTRRegressor as LAFTRRegressor
    from fairveil.models.logistic.estimator import LinearRegressor as LinearRegressor
    from fairveil.models.logistic.estimator import LogisticClassifier as LogisticClassifier
    from fairveil.models.postprocess.wrapper import FairPostprocessor as FairPostprocessor
    from fairveil.models.regressor import FairRegressor as FairRegressor
    from fairveil.models.vision.estimator import FinetuneClassifier as FinetuneClassifier
    from fairveil.runner.api import audit as audit
    from fairveil.runner.api import check as check
    from fairveil.runner.api import predict as predict
    from fairveil.runner.api import report as report
    from fairveil.runner.api import run as run
    from fairveil.tasks.datasets.source import DatasetSource as DatasetSource

_MODULES = {
    "BoostingClassifier": "models.boosting.estimator",
    "BoostingRegressor": "models.boosting.estimator",
    "DatasetSource": "tasks.datasets.source",
    "EncryptedClassifier": "models.encrypted.estimator",
    "EncryptedRegressor": "models.encrypted.estimator",
    "FairClassifier": "models.classifier",
    "FairRegressor": "models.regressor",
    "FairPostprocessor": "models.postprocess.wrapper",
    "FinetuneClassifier": "models.vision.estimator",
    "FitContext": "models.fitting",
    "FitResult": "models.fitting",
    "LAFTRClassifier": "models.laftr.estimator",
    "LAFTRRegressor": "models.laftr.estimator",
    "LinearRegressor": "models.logistic.estimator",
    "LogisticClassifier": "models.logistic.estimator",
    "OpacusClassifier": "models.dp_sgd",
    "Predictions": "models.data",
    "PrivacyConfig": "models.config",
    "StudyError": "runner.api",
    "audit": "runner.api",
    "check": "runner.api",
    "declare_parameters": "core.settings",
    "predict": "runner.api",
    "report": "runner.api",
    "run": "runner.api",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    """Import and return the exported object `name`, on its first use."""
    if name not in _MODULES:
        raise AttributeError(f"module 'fairveil' has no attribute {name!r}")
    return getattr(import_module(f"fairveil.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
