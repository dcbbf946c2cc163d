"""The `method` section of a study file: validate it, and create its estimator."""

import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from pydantic_core import to_jsonable_python

from fairveil.core.errors import UserError, suggest_name
from fairveil.core.settings import get_values, list_keys, validate_settings
from fairveil.models.config import FairnessConfig, MethodConfig, MethodTags, PrivacyConfig
from fairveil.models.goals import FairnessGoal, PrivacyGoal, Task
from fairveil.models.registry import METHODS
from fairveil.models.vision.config import ImageConfig
from fairveil.tasks.plugins import PluginLoader, is_import_path

if TYPE_CHECKING:
    from fairveil.models.base import FairEstimator

# Any plug-in takes these, unless it has an argument of that name.
CONSTRAINT_KEYS = frozenset(
    {"fairness", "max_gap", "min_ratio", "confidence", "threshold", "selection_rate"}
)
IMAGE_KEYS = frozenset(list_keys(ImageConfig))


@dataclass(frozen=True, eq=False)
class Method:
    kind: str
    parameters: dict[str, Any]  # the estimator's arguments, as YAML values
    config: MethodConfig  # for a plug-in, its estimator, which is a `MethodConfig` too
    image_config: ImageConfig
    source_digest: str | None = None  # a digest of the source of a plug-in's classes

    @cached_property
    def tags(self) -> MethodTags:
        return self.config.get_method_tags()

    @cached_property
    def fairness(self) -> FairnessGoal:
        return self.config.get_fairness_goal()

    @cached_property
    def privacy(self) -> PrivacyGoal:
        return self.config.get_privacy_goal()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The `method` section that recreates this method. It omits image keys at their default."""
        defaults, values = get_values(ImageConfig()), get_values(self.image_config)
        image_settings = {key: value for key, value in values.items() if value != defaults[key]}
        return {"kind": self.kind, **to_jsonable_python(image_settings), **self.parameters}

    def validate_for_tables(self) -> None:
        if not self.tags.input_types & {"tabular", "scores", "scored_table"}:
            raise UserError(f"`kind: {self.kind}` needs images. Name their column in data.images.")

    def validate_task(self, task: Task) -> None:
        """Raise `UserError` if this method or one of its keys does not suit `data.task`."""
        try:
            self.config.validate_task(task)
        except UserError as error:
            raise UserError(f"kind {self.kind}, with data.task {task}: {error}") from None

    def create_estimator(self) -> "FairEstimator":
        if self.kind in METHODS:
            return pkgutil.resolve_name(METHODS[self.kind].estimator_path)(
                **get_values(self.config)
            )
        return cast("FairEstimator", self.config).__sklearn_clone__()


def create_method(section: Mapping[str, Any], plugins: PluginLoader) -> Method:
    """Validate a `method` section, and build its `Method`.

    Raises:
        UserError: If the kind cannot be imported, or rejects a key or a value.
    """
    arguments = dict(section)
    kind = arguments.pop("kind", None)
    method_class, keys = _resolve_kind(kind, plugins), list_method_keys(kind, plugins)
    if not _keeps_ledger(kind, method_class) and arguments.pop("epsilon", None) is not None:
        raise UserError(
            f"kind {kind} cannot be trained under method.epsilon, as it keeps no privacy ledger. "
            "To run it with no guarantee, set that key to null for it: `method.epsilon: [null]` "
            "in its grid."
        )
    if issubclass(method_class, FairnessConfig) and "fairness_weight" in arguments:
        arguments["fairness_weight"] = arguments["fairness_weight"] or 0  # null turns it off
    image_settings = {key: value for key, value in arguments.items() if key in IMAGE_KEYS}
    arguments = {
        key: value
        for key, value in arguments.items()
        if key in keys or not (key in IMAGE_KEYS or value is None)
    }
    config: MethodConfig
    if kind in METHODS:
        config = validate_settings(
            method_class, arguments, "method.", f" of kind {kind}"
        ).apply_defaults()
        config.validate_combination()
        parameters, digest = to_jsonable_python(get_values(config)), None
    else:
        config = _create_plugin_estimator(kind, arguments, plugins)
        is_native = isinstance(config, method_class)
        defaults = {k: v for k, v in get_values(config).items() if k in keys} if is_native else {}
        parameters = arguments | to_jsonable_python(defaults)
        digest = plugins.compute_source_digest([kind, *_list_nested_kinds(arguments)])
        image_settings = {k: v for k, v in image_settings.items() if is_native or k not in keys}
    image_config = validate_settings(ImageConfig, image_settings, "method.")
    return Method(kind, parameters, config, image_config, digest)


def list_method_keys(kind: object, plugins: PluginLoader) -> set[str]:
    """Return the `method` keys that are arguments of the estimator of `kind`."""
    method_class = _resolve_kind(kind, plugins)
    if kind in METHODS:
        return set(list_keys(method_class))
    parameters = inspect.signature(method_class).parameters.values()
    keys = {
        parameter.name
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    return (
        keys - _list_data_arguments()
        if issubclass(method_class, MethodConfig)
        else keys | CONSTRAINT_KEYS
    )


def _resolve_kind(kind: Any, plugins: PluginLoader) -> type:
    if is_import_path(kind):
        if not inspect.isclass(method_class := plugins.load(kind, "method.kind")):
            raise UserError(f"method.kind: {kind!r} is not a class.")
        return method_class
    if isinstance(kind, dict):
        raise UserError(
            "method.kind takes a class or its name, and the other `method` keys its arguments."
        )
    if not isinstance(kind, str) or kind not in METHODS:
        raise UserError(
            f"method.kind is {kind!r}. {suggest_name(str(kind), METHODS)} An estimator of your own "
            "is named as package.module:ClassName."
        )
    return METHODS[kind].config_class


def _keeps_ledger(kind: str, method_class: type) -> bool:
    if kind in METHODS or not issubclass(method_class, PrivacyConfig):
        return issubclass(method_class, PrivacyConfig)
    from fairveil.models.base import FairEstimator

    return issubclass(method_class, FairEstimator)


def _list_nested_kinds(value: Any) -> list[str]:
    if not isinstance(value, list | dict):
        return []
    own = [value["kind"]] if isinstance(value, dict) and is_import_path(value.get("kind")) else []
    items = value.values() if isinstance(value, dict) else value
    return own + [kind for item in items for kind in _list_nested_kinds(item)]


def _list_data_arguments() -> set[str]:
    """Return the arguments of an estimator that a study's `data` and `seed` replace."""
    from fairveil.models.regressor import FairRegressor

    return set(list_keys(FairRegressor)) - set(list_keys(MethodConfig))


def _create_plugin_estimator(
    kind: str, arguments: dict[str, Any], plugins: PluginLoader
) -> "FairEstimator":
    from fairveil.models.base import FairEstimator
    from fairveil.models.classifier import FairClassifier
    from fairveil.models.external import ExternalEstimator, get_estimator_type, validate_estimator
    from fairveil.models.regressor import FairRegressor

    try:
        method_class = _resolve_kind(kind, plugins)
        own_keys = (
            arguments.keys()
            if issubclass(method_class, MethodConfig)
            else inspect.signature(method_class).parameters.keys()
        )
        constraint = {
            key: arguments[key]
            for key in (CONSTRAINT_KEYS - own_keys) & arguments.keys()
            if arguments[key] is not None
        }
        estimator = _instantiate(
            {"kind": kind}
            | {k: v for k, v in arguments.items() if k not in CONSTRAINT_KEYS - own_keys},
            plugins,
        )
        if not isinstance(estimator, FairEstimator):
            validate_estimator(estimator)
            nested = estimator.get_params().values() if hasattr(estimator, "get_params") else ()
            if any(
                isinstance(value, MethodConfig) and value.get_privacy_goal().epsilon
                for value in nested
            ):
                raise UserError(
                    "it keeps no privacy ledger, so an `epsilon` inside it guarantees nothing"
                )
            adapter = ExternalEstimator(estimator=estimator, **constraint).validate_config()
            if get_estimator_type(estimator) == "classifier":  # any other depends on data.task
                adapter.validate_scores()
            return adapter
        base = FairRegressor if isinstance(estimator, FairRegressor) else FairClassifier
        for name in ("fit", "predict", "predict_proba"):
            if getattr(type(estimator), name, None) is not getattr(base, name, None):
                raise UserError(
                    f"a study does not call a {base.__name__}'s `{name}`. Override `fit_predictor`"
                )
        if ignored := _list_data_arguments() & arguments.keys():
            raise UserError(f"in a study, `{min(ignored)}` is set by the `data` section or `seed`")
        return estimator.copy_with(**get_values(estimator.validate_config()))
    except Exception as error:
        raise UserError(f"method.kind {kind} cannot be used with these keys: {error}") from error


def _instantiate(value: Any, plugins: PluginLoader) -> Any:
    """Replace each mapping whose `kind` is an import path by a call with its other keys."""
    if isinstance(value, list):
        return [_instantiate(item, plugins) for item in value]
    if not isinstance(value, dict):
        return value
    arguments = {key: _instantiate(item, plugins) for key, item in value.items()}
    if not is_import_path(arguments.get("kind")):
        return arguments
    return plugins.load(arguments.pop("kind"), "kind")(**arguments)
