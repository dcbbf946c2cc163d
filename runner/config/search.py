"""The `search` section of a study file: a Tune search space, an algorithm and a scheduler."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fairveil.core.errors import UserError, suggest_name
from fairveil.core.settings import ConfigSection, Count

if TYPE_CHECKING:
    from ray.tune.search.sample import Domain

    from fairveil.models.fairness.metrics.base import MetricNames

DISTRIBUTIONS = [
    *("choice", "uniform", "quniform", "loguniform", "qloguniform"),
    *("randint", "qrandint", "lograndint", "qlograndint", "randn", "qrandn"),
]
PRIVATE_RUNG_COUNT = 4
CONSTRAINED_PREFIX = "validation_constrained_"
Point = dict[str, Any]  # a value for each dotted key


def _validate_distribution(distribution: dict[str, list[Any]]) -> dict[str, list[Any]]:
    if len(distribution) != 1 or (name := next(iter(distribution))) not in DISTRIBUTIONS:
        raise ValueError(
            "name one of Tune's distributions. "
            f"{suggest_name(str(*list(distribution)[:1]), DISTRIBUTIONS)}"
        )
    if name == "choice" and not distribution[name]:
        raise ValueError("a choice needs at least one value")
    return distribution


Distribution = Annotated[
    dict[str, list[Any]],
    BeforeValidator(lambda value: {"choice": value} if isinstance(value, list) else value),
    AfterValidator(_validate_distribution),
]


class SearchConfig(ConfigSection):
    space: Annotated[dict[str, Distribution], Field(min_length=1)]
    num_samples: Count = 20
    algorithm: Literal["random", "optuna"] = "random"
    scheduler: Literal["asha"] | None = None
    metric: str | None = None  # by default the task's main score, less a penalty on an excess gap
    grace_period: Count = 5  # in epochs
    reduction_factor: Annotated[float, Field(gt=1)] = 3

    @property
    def is_adaptive(self) -> bool:
        """Whether a point depends on the results of earlier ones."""
        return self.algorithm != "random"

    def resolve_metric(self, names: MetricNames) -> str:
        """Return the searched metric, given the `names` of the metrics of the study's task.

        Raises:
            UserError: If the task has no such metric, or it is not one that can be searched.
        """
        choices = [f"{CONSTRAINED_PREFIX}{names.main}"] + [
            f"validation_{name}" for name in names.validation if name != "selection_rate_ratio"
        ]
        if self.metric and self.metric not in choices:
            raise UserError(
                f"search.metric is {self.metric!r}. For this data.task, set it to one of "
                f"{', '.join(choices)}."
            )
        return self.metric or choices[0]

    def list_scheduler_epochs(self) -> tuple[int, ...]:
        """List the epochs of ASHA's first rungs. A trial with an ε can be stopped only at these."""
        rungs = (
            self.grace_period * self.reduction_factor**index for index in range(PRIVATE_RUNG_COUNT)
        )
        return tuple(sorted(set(map(math.ceil, rungs)))) if self.scheduler else ()

    def build_domains(self) -> dict[str, Domain]:
        from ray import tune

        domains = {}
        for key, distribution in sorted(self.space.items()):
            ((name, arguments),) = distribution.items()
            try:
                domains[key] = (
                    tune.choice(arguments) if name == "choice" else getattr(tune, name)(*arguments)
                )
                if name != "choice" and not domains[key].lower < domains[key].upper:
                    raise ValueError("the lower bound must be below the upper")
                if name.endswith("randn") and self.is_adaptive:
                    raise ValueError("Optuna has no normal distribution")
                if name.startswith("qlog") and self.is_adaptive:
                    raise ValueError("Optuna cannot quantize a logarithmic distribution")
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"search.space.{key}: {name} rejects {arguments}: {error}."
                ) from None
        return domains

    def sample_points(self, seed: int) -> Iterator[Point]:
        """Yield the points of a random search. Raising `num_samples` only appends points."""
        import numpy as np

        domains, rng = self.build_domains(), np.random.default_rng(seed)
        for _ in range(self.num_samples):
            yield self.round_point(
                {key: domain.sample(random_state=rng) for key, domain in domains.items()}
            )

    def list_extreme_points(self, seed: int) -> list[Point]:
        """List the points at which to validate the search space.

        They are one sample, and its copies with each key in turn at each of its choices or bounds.
        """
        sample = next(self.sample_points(seed))
        points = [sample]
        for key, distribution in self.space.items():
            ((name, values),) = distribution.items()
            if name != "choice":
                is_upper_exclusive = name in ("randint", "lograndint")
                values = (
                    [] if name.endswith("randn") else [values[0], values[1] - is_upper_exclusive]
                )
            points += [sample | {key: value} for value in values]
        return points

    def round_point(self, point: Mapping[str, Any]) -> Point:
        """Return `point` as Python values, with continuous ones rounded to keep names short.

        They keep three significant digits, unless their distribution is quantized.
        """
        rounded = {}
        for key, distribution in self.space.items():
            ((name, arguments),) = distribution.items()
            value = point[key].item() if hasattr(point[key], "item") else point[key]
            if name != "choice" and isinstance(value, float):
                value = float(f"{value:.{12 if name.startswith('q') else 3}g}")
                value = (
                    value if name.endswith("randn") else min(max(value, arguments[0]), arguments[1])
                )
            rounded[key] = value
        return rounded


def convert_domain(domain: Domain) -> dict[str, list[Any]]:
    """Return the entry of `search.space` for one of Tune's distribution objects."""
    from ray.tune.search import sample

    if isinstance(domain, sample.Categorical):
        return {"choice": domain.categories}
    if not isinstance(domain, sample.Float | sample.Integer):
        raise UserError(
            f"search.space: a study cannot store {type(domain).__name__}. Use one of "
            f"{DISTRIBUTIONS}."
        )
    sampler, prefix, step = domain.get_sampler(), "", []
    if isinstance(sampler, sample.Quantized):
        sampler, prefix, step = sampler.get_sampler(), "q", [sampler.q]
    if isinstance(sampler, sample.Normal):
        return {f"{prefix}randn": [sampler.mean, sampler.sd, *step]}
    if isinstance(sampler, sample.LogUniform):
        prefix += "log"
    name = "uniform" if isinstance(domain, sample.Float) else "randint"
    return {prefix + name: [domain.lower, domain.upper, *step]}
