"""The two kinds of experiment that can be repeated: a conjugate family's, and a `Model`'s."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import conjugate
from ..inference.importance import importance
from ..inference.infer import infer
from ..inference.laplace import laplace
from ..inference.mcmc.route import mcmc
from ..inference.quadrature import quadrature
from ..inference.result import InferenceWarning
from ..models.binding import Binding
from ..models.densities import fisher_information, independent_entries
from ..models.information import NotRegularError
from ..models.model import Model
from ..models.problem import Problem
from ..numerics.maximise import maximise
from ..numerics.newton import Status
from ..tracing.inputs import (
    BINARY,
    COUNT,
    FINITE,
    MASS,
    NONNEGATIVE,
    POSITIVE,
    Array,
    Domain,
    checked,
)
from .replication import study
from .results import Study

UNIDENTIFIED = "If that is all of a size, check that so many rows identify every parameter."


class _Family(NamedTuple):
    statistic: str
    size: str
    parameter: Domain
    observation: Domain
    draw: Callable[..., Array]  # the statistic, from a NumPy generator, θ, n and the sd
    mle: Callable[[Array, Array], Array]
    variance: Callable[[Array, Array], Array]  # one over the information in an observation


_FAMILIES: frozendict[Any, _Family] = frozendict(
    {
        conjugate.binomial: _Family(
            "successes",
            "trials",
            MASS,
            BINARY,
            lambda rng, p, n, _: rng.binomial(n.astype(int), p),
            lambda s, n: s / n,
            lambda p, _: p * (1 - p),
        ),
        conjugate.poisson: _Family(
            "total",
            "exposure",
            POSITIVE,
            COUNT,
            lambda rng, rate, n, _: rng.poisson(n * rate),
            lambda s, n: s / n,
            lambda rate, _: rate,
        ),
        conjugate.exponential: _Family(
            "total",
            "n",
            POSITIVE,
            NONNEGATIVE,
            lambda rng, rate, n, _: rng.gamma(n) / rate,
            lambda s, n: n / s,
            lambda rate, _: rate**2,
        ),
        conjugate.normal: _Family(
            "mean",
            "n",
            FINITE,
            FINITE,
            lambda rng, mean, n, sd: rng.normal(mean, sd / n**0.5),
            lambda s, n: s,
            lambda x, sd: 0 * x + sd**2,
        ),
    }
)


def as_sizes(sizes: Any) -> np.ndarray:
    sizes = np.atleast_1d(checked(checked(sizes, "sizes", COUNT), "sizes", POSITIVE)).astype(int)
    if sizes.ndim > 1 or not len(sizes):
        raise ValueError(f"sizes must be a list of sample sizes, but has shape {sizes.shape}.")
    return sizes


class Conjugate:
    """An experiment with one parameter and one sufficient statistic."""

    def __init__(self, update: Any, prior: Any, sd: Any) -> None:
        if not callable(update) or update not in _FAMILIES:
            raise TypeError(
                "model must be a bj.Model, or binomial, poisson, exponential or normal from "
                "bj.conjugate."
            )
        if (
            prior is None
            or len(getattr(prior, "batch_shape", ())) > 0
            or (sd is None) == (update is conjugate.normal)
        ):
            raise TypeError("A conjugate family needs one prior=, and only the normal an sd=.")
        self.family, self.sd = (
            _FAMILIES[update],
            None if sd is None else checked(sd, "sd", POSITIVE),
        )
        self.update = functools.partial(update, prior, **({} if sd is None else {"sd": sd}))

    def posterior(self, statistic: Array, n: Array) -> Any:
        return self.update(**{self.family.statistic: statistic, self.family.size: n}).posterior

    def error(self, at: Array, n: Array) -> Array:
        """One over the root of the information."""
        return (self.family.variance(at, self.sd) / n) ** 0.5

    def simulate(self, key: Array, setting: int, truth: Array, n: int, count: int) -> Array:
        """NumPy draws a million of these before XLA could compile a sampler."""
        rng = np.random.default_rng([*np.asarray(jax.random.key_data(key)), setting])
        return self.family.draw(rng, truth, np.full(count, float(n)), self.sd).astype(float)

    def observed(self, data: Any, sizes: np.ndarray) -> Array:
        """The statistic at each size, as given by its name or from the first observations."""
        if isinstance(data, Mapping) and self.family.statistic in data:
            given = np.atleast_1d(checked(data[self.family.statistic], "data", FINITE))
            if given.shape != sizes.shape:
                raise ValueError(f"data has {len(given)} statistics for {len(sizes)} sizes.")
            self.posterior(given, sizes)
            return given
        y = np.asarray(
            checked(
                data["y"] if isinstance(data, Mapping) else data, "data", self.family.observation
            )
        )
        if y.ndim != 1 or len(y) < sizes.max():
            raise ValueError(
                f"data has shape {y.shape}, but sizes need {sizes.max()} observations."
            )
        return np.cumsum(y)[sizes - 1] / (sizes if self.family.statistic == "mean" else 1)


class Maximum(NamedTuple):
    """Where a search ended, as the entries that are free to vary, even if that is no maximum."""

    point: Array
    information: Array
    on_boundary: Array
    ok: Array


class Modelled:
    """A `Model` with inputs that are fixed or drawn, whose first n rows are a sample of size n."""

    def __init__(self, model: Model, data: Any, rows: int | None) -> None:
        self.model, self.rows = model, rows
        self.inputs = data if callable(data) else lambda _: data
        self.binding = self.bind(jax.random.key(0))
        self.layout, (self.kept, self.restore) = (
            self.binding.layout,
            independent_entries(self.binding),
        )
        self.labels = np.array(self.layout.labels())[self.kept].tolist()

    def bind(self, key: Array) -> Binding:
        data = self.inputs(key)
        binding = Binding(self.model, {} if data is None else data)
        return binding if isinstance(binding.data.value, dict) else Binding(self.model, {"y": data})

    def checked_truth(self, truth: Any) -> Array:
        values = self.layout.join(truth, "truth")
        if not np.isfinite(self.binding.unconstrain(values)).all():
            raise ValueError(f"truth must lie inside the supports, but is {truth}.")
        return values

    def simulate(self, key: Array, truth: Array) -> dict[str, Array]:
        """Data with observations drawn at a vector of parameters, or as they are for None."""
        binding = self.bind(jax.random.fold_in(key, 0))
        data, given = dict(binding.data.value), binding.data.observations
        if truth is not None:
            law = self.model.law(binding.from_values(truth)[0], binding.data)
            shape = () if given is None else np.shape(given)[: np.ndim(given) - law.event_ndim]
            shape = np.broadcast_shapes(shape, law.batch_shape) or (
                () if self.rows is None else (self.rows,)
            )
            data["y"] = law._broadcast(shape).sample(jax.random.fold_in(key, 1))
        if (*(shape := np.shape(data.get("y", 0))), 0)[0] < (self.rows or 0):
            raise ValueError(f"y has shape {shape}, but sizes need {self.rows} rows.")
        return data

    def first(self, n: Array, data: dict[str, Array]) -> Model:
        weights = jnp.arange(len(data["y"])) < n
        return self.model.weighted(
            weights if self.model.weights is None else weights * self.model.weights
        )

    def information(self, model: Model, data: Any, point: Array) -> Array:
        try:
            return fisher_information(model, self.layout.split(self.restore(point)), data)
        except NotRegularError:  # its place is taken by the sum of squared scores
            binding = Binding(model, data)

            def each(x: Array) -> Array:
                law, y = model.observe(binding.from_values(self.restore(x))[0], binding.data)
                return model.weigh(law.log_prob(y)).ravel()

            scores = jax.jacfwd(each)(point)
            return scores.T @ scores

    def maximum(self, model: Model, data: Any, prior: bool = False) -> Maximum:
        problem = Problem(model, data, jacobian=False, prior=prior)
        point, on_boundary, ok = _search(problem.target, problem.start)
        point = point[self.kept]
        return Maximum(point, self.information(model, data, point), on_boundary, ok)


@jax.jit
def _search(target: Any, start: Array) -> tuple[Array, Array, Array]:
    found = maximise(target, start)
    # A search that stalls beside a density of zero has reached a bound that the data set.
    slope = jax.grad(height := target.prepare())(found.point)
    beyond = height(found.point + 1e-6 * (1 + abs(found.point)) * jnp.sign(slope))
    is_cliff = (found.status == Status.STALLED) & ~(beyond > -jnp.inf)
    values = target.evaluate(found.point).values
    return (
        values,
        is_cliff | (found.status == Status.ESCAPING),
        is_cliff | (found.status == Status.CONVERGED),
    )


def _weighted_if_even(key: Array, model: Any, data: Any) -> Any:
    post = importance(key, model, data)
    return dataclasses.replace(post, ok=post.ok & (post.diagnostics.pareto_k < 0.5))


def escalating_study(
    key: Array, analysis: Callable[..., Any], route: Any, size: int, replicates: int, **options: Any
) -> Study:
    """A study of `analysis(route, key, ...)`, which escalates as a plain call of the route does."""
    cheap: dict[Any, Any] = {mcmc: functools.partial(mcmc, method="hmc")}
    cheap |= {infer: _weighted_if_even} if size > 2 else {}
    first = cheap.get(route) if size <= 100 else None
    if route in (laplace, quadrature):
        route = functools.partial(lambda fit, _, *args: fit(*args), route)
    fallback = first and functools.partial(analysis, route)
    function = functools.partial(analysis, first or route)
    return inner_study(key, function, replicates=replicates, fallback=fallback, **options)


def inner_study(key: Array, function: Callable[..., Any], **options: Any) -> Study:
    """A whole study, inside a result that reports its failures and cannot be resumed."""
    with warnings.catch_warnings(action="ignore", category=InferenceWarning):
        found = study(key, function, **options)
    if np.any(found.done < found.replicates):
        raise KeyboardInterrupt
    return found
