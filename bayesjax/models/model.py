"""The two ways to write a model: one log density, or a prior and a likelihood."""

import abc
import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..distributions.supports import Interval, Simplex, Support
from ..tracing.inputs import (
    NONNEGATIVE,
    Array,
    ArrayLike,
    UnknownNameError,
    as_float,
    checked,
    first_offender,
    is_traced,
    namespace,
    on_host,
    suggest,
)
from .data import Data
from .priors import Flat, Jeffreys, JeffreysPlace

type Params = dict[str, Array]
# What is known of a log density: it has one mode; or it has few and wide ones; or nothing; or it is
# too costly to search widely once it has shown a mode.
type Landscape = Literal["unimodal", "smooth", "unknown", "costly"]


class _Later(eqx.Module):
    """A function of earlier parameters, held where `jit` and `vmap` do not take it for an array."""

    function: Callable[..., Any] = eqx.field(static=True)


def takes_two(function: Callable[..., Any]) -> bool:
    """Whether a user's function wants a second argument, the data."""
    try:
        signature = list(inspect.signature(function).parameters.values())
    except ValueError:
        signature = []
    positional = [p for p in signature if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    # A second argument with a default, as in `lambda p, scale=scale:`, is not there for the data.
    second = positional[1] if len(positional) > 1 else None
    return len(positional) != 1 and (
        second is None or second.default in (second.empty, None) or second.name == "data"
    )


def call(function: Callable[..., Any], params: Params, data: Data, names: tuple[str, ...]) -> Any:
    """Call a user's function of `(params, data)` or of `params`, and explain unknown names."""
    try:
        return function(dict(params), data.value) if takes_two(function) else function(dict(params))
    except KeyError as error:
        name = error.args[0] if error.args else None
        if name in data.unusable:
            raise TypeError(data.unusable[name]) from None
        if name in names and name not in params:
            raise UnknownNameError(
                f"{name!r} is used before it is defined. A prior or support may depend only on "
                f"the parameters listed before it, so move {name!r} up."
            ) from error
        columns = list(data.value) if isinstance(data.value, dict) else []
        raise UnknownNameError(
            f"The model asks for {name!r}, which is not among the parameters {list(names)} or "
            f"not among the data {columns}.{suggest(name, {*names, *columns} - {name})}"
        ) from error


class AbstractModel(eqx.Module):
    """Named parameters, in a fixed order, and a log density over them."""

    names: tuple[str, ...] = eqx.field(static=True)
    entries: tuple[Any, ...]

    def _set_parameters(self, entries: Mapping[str, Any], argument: str) -> None:
        if not isinstance(entries, Mapping):
            raise TypeError(f"{argument} must be a dict with an entry for each parameter.")
        self.names = tuple(entries)
        self.entries = tuple(
            _Later(entry) if callable(entry) else self._check_entry(name, entry)
            for name, entry in entries.items()
        )

    @property
    def is_hierarchical(self) -> bool:
        return any(isinstance(entry, _Later) for entry in self.entries)

    @property
    def functions(self) -> list[Callable[..., Any]]:
        """Those that the model was made from."""
        later = [entry.function for entry in self.entries if isinstance(entry, _Later)]
        return [*later, *filter(callable, vars(self).values())]

    @property
    def labels(self) -> Mapping[str, tuple[str, ...]]:
        """For a vector of real parameters, the names under which results show its entries."""
        return {}

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of the estimates has to know, such as how the response was coded."""
        return ()

    def landscape(self, with_prior: bool) -> Landscape:
        """How hard the search for modes has to look."""
        return "unknown"

    def guess(self, data: Any) -> np.ndarray | None:
        """An unconstrained point near the mode, from concrete data, if the model knows one."""
        return None

    def encode(self, data: Any) -> Any:
        """The data that the model's functions see."""
        return data

    def bind(self, data: Any) -> Self:
        """The model, with anything that it has to work out from the data before it is traced."""
        return self

    def unfold(self, choose: Callable[[str, Any], Array], data: Data) -> tuple[Params, list]:
        """Walk through the parameters in order, letting `choose` give each entry a value."""
        params: Params = {}
        entries = []
        for name, entry in zip(self.names, self.entries, strict=True):
            if isinstance(entry, _Later):
                entry = self._check_entry(name, call(entry.function, params, data, self.names))
            params[name] = choose(name, entry)
            entries.append(entry)
        return params, entries

    def log_priors(self, params: Params, entries: list) -> dict[str, Array]:
        """The term of each parameter that has a prior, and not just a support."""
        return {
            f"The log prior of {name!r}": entry.log_prob(params[name])
            for name, entry in zip(self.names, entries, strict=True)
            if not isinstance(entry, Support)
        }

    @abc.abstractmethod
    def _check_entry(self, name: str, entry: Any) -> Any: ...

    @abc.abstractmethod
    def terms(self, params: Params, entries: list, data: Data) -> tuple[dict[str, Array], Any]:
        """The arrays that sum to the log density, the likelihood last; and its law, if any."""

    @abc.abstractmethod
    def is_proper(self, entry: Any) -> bool | None:
        """Whether a parameter's prior integrates to 1, or None if that is not known."""


class LogDensity(AbstractModel):
    """A model given as one function: the log posterior, up to a constant.

    Args:
        function: `(params, data) -> scalar`, or `params -> scalar`, in pure JAX. It sees the
            parameters on their own scale and must not add Jacobians.
        supports: For each parameter a support, such as `bj.real(3)` or `bj.positive()`, or a
            function of the earlier parameters that returns one.
    """

    function: Callable[..., Array] = eqx.field(static=True)

    def __init__(self, function: Callable[..., Array], supports: Mapping[str, Any]) -> None:
        if not callable(function):
            raise TypeError("LogDensity takes the function first, then the supports.")
        self.function = function
        self._set_parameters(supports, "supports")

    def _check_entry(self, name: str, entry: Any) -> Any:
        if not isinstance(entry, Support):
            raise TypeError(
                f"The support of {name!r} must be like bj.real(3) or bj.positive(), not {entry!r}."
            )
        return entry

    def terms(self, params: Params, entries: list, data: Data) -> tuple[dict[str, Array], Any]:
        value = call(self.function, params, data, self.names)
        if value is None or np.shape(value) != ():
            found = "None" if value is None else f"shape {np.shape(value)}: sum its terms"
            raise ValueError(f"The log density must return a scalar, but returned {found}.")
        return {"The log density": as_float(value, "The log density")}, None

    def is_proper(self, entry: Any) -> bool | None:
        return None


class Model(AbstractModel):
    """A model given as a prior and a likelihood.

    Args:
        prior: For each parameter a continuous distribution, whose shape and support the parameter
            takes; or `Flat(support)`; or a function of the earlier parameters (and optionally the
            data) that returns either; or `Jeffreys(support)`. Or one `Jeffreys` for them all.
        likelihood: `(params, data) -> Distribution`: the law of `data["y"]`.
        latent: The parameters that `mle`, `reml` and `map_estimate` integrate out.
        coefficients: Those that `reml` integrates out too, under a flat prior.

    >>> model = bj.Model({"p": bj.Beta(1, 1)}, lambda params, data: bj.Binomial(20, params["p"]))
    >>> print(f"{bj.map_estimate(model, {'y': 4}).params['p']:.3f}")
    0.200
    """

    likelihood: Callable[..., Distribution] = eqx.field(static=True)
    blocks: tuple[tuple[str, ...], ...] = eqx.field(static=True)  # of Jeffreys' prior
    held: Any  # its `at`
    weights: Array
    removed: Array  # how much of each observation the likelihood leaves out
    latent: tuple[str, ...] = eqx.field(static=True)
    coefficients: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        prior: Any,
        likelihood: Callable[..., Distribution],
        *,
        latent: Iterable[str] | str = (),
        coefficients: Iterable[str] | str = (),
    ) -> None:
        if not callable(likelihood):
            raise TypeError("likelihood must be a function (params, data) -> Distribution.")
        self.likelihood, self.blocks, self.held = likelihood, (), None
        self.weights = self.removed = None
        if isinstance(prior, Jeffreys) and prior.names:
            self.blocks, self.held = prior.blocks, prior.at
            prior = dict(zip(prior.names, map(JeffreysPlace, prior.supports), strict=True))
        elif isinstance(prior, Mapping):
            prior = dict(prior)
            for name, entry in prior.items():
                if isinstance(entry, Jeffreys) and not entry.names:
                    self.blocks, self.held = (*self.blocks, (name,)), entry.at or self.held
                    prior[name] = JeffreysPlace(*entry.supports)
        self._set_parameters(prior, "prior")
        self.latent, self.coefficients = self._own(latent), self._own(coefficients)
        for name in set(self.latent) & set(self.coefficients):
            raise ValueError(f"{name!r} cannot be both latent and a coefficient.")

    def _own(self, names: Iterable[str] | str) -> tuple[str, ...]:
        names = (names,) if isinstance(names, str) else tuple(names)
        for name in set(names) - set(self.names):
            raise UnknownNameError(f"The prior has no {name!r}.{suggest(name, self.names)}")
        return names

    @property
    def prior(self) -> dict[str, Any]:
        entries = (getattr(entry, "function", entry) for entry in self.entries)
        shown = (Jeffreys(x.support) if isinstance(x, JeffreysPlace) else x for x in entries)
        return dict(zip(self.names, shown, strict=True))

    def _check_entry(self, name: str, entry: Any) -> Any:
        if not isinstance(entry, Distribution | Flat):
            raise TypeError(
                f"The prior of {name!r} must be a bayesjax distribution, bj.Flat(support), or a "
                f"function of earlier parameters that returns one, but is {entry!r}."
            )
        if isinstance(entry, Distribution) and entry.is_discrete:
            raise ValueError(
                f"The prior of {name!r} is discrete, and parameters must be continuous. "
                "Sum it out of the likelihood, for example with bj.Mixture."
            )
        return entry

    def weighted(self, weights: ArrayLike) -> Self:
        """The model in which each row of `data["y"]` counts as so many observations.

        Weights of 0 and 1 give many sample sizes, or folds, from one compilation.
        """
        model = copy.copy(self)
        object.__setattr__(model, "weights", checked(weights, "weights", NONNEGATIVE))
        return model

    def _without(self, removed: Array) -> Self:
        """The model for cross-validation. Unlike a weight, this leaves Jeffreys' prior as it is."""
        model = copy.copy(self)
        object.__setattr__(model, "removed", removed)
        return model

    def weigh(self, each: Array) -> Array:
        """Apply the weights to a number for each observation."""
        if self.weights is None:
            return each
        if self.weights.shape != each.shape[:1]:
            raise ValueError(
                f"weights has shape {self.weights.shape}, but the observations {each.shape}."
            )
        weights = on_host(self.weights).reshape(self.weights.shape + (1,) * (each.ndim - 1))
        return weights * namespace(each, weights).where(weights == 0, 0.0, each)

    def copies(self, law: Any, data: Data) -> Array:
        """How many observations share each element of the law."""
        if self.weights is None:
            return data.copies(law.draw_shape)
        shape = np.shape(data.observations)[: np.ndim(data.observations) - law.event_ndim]
        own = (1,) * (len(shape) - len(law.batch_shape)) + law.batch_shape
        shared = tuple(axis for axis, length in enumerate(own) if length == 1)
        return self.weigh(np.ones(shape)).sum(shared).reshape(law.batch_shape)

    def law(self, params: Params, data: Data) -> Distribution:
        """The distribution of the observations."""
        law = call(self.likelihood, params, data, self.names)
        if not isinstance(law, Distribution):
            raise TypeError(
                f"likelihood must return a distribution, but returned a {type(law).__name__}. "
                "For a density of your own, use bj.Custom or bj.LogDensity."
            )
        return law

    def observe(self, params: Params, data: Data) -> tuple[Distribution, Array]:
        """The law and the observations, checked against each other."""
        if data.observations is None:
            raise ValueError(
                data.unusable.get("y", 'A Model needs its observations in data["y"], but got none.')
            )
        law, y = self.law(params, data), as_float(data.observations, "data['y']")
        shape = law.draw_shape
        fits = all(a in (1, b) for a, b in zip(shape[::-1], y.shape[::-1], strict=False))
        if not fits or np.prod(shape[: max(len(shape) - y.ndim, 0)]) != 1:
            raise ValueError(
                f"The likelihood has shape {shape}, but data['y'] has shape {y.shape}. "
                "Broadcasting them would miscount the observations: give both the same shape."
            )
        if not is_traced(y):
            data.edges = _check_observations(law, np.asarray(y))
        return law, y

    def terms(self, params: Params, entries: list, data: Data) -> tuple[dict[str, Array], Any]:
        law, y = self.observe(params, data)
        fit = self.weigh(each := law.log_prob(y))
        if self.removed is not None:
            counts = self.weigh(np.ones(each.shape)) - self.removed
            fit = counts * jnp.where(counts == 0, 0.0, each)
        return self.log_priors(params, entries) | {"The log likelihood of data['y']": fit}, law

    def is_proper(self, entry: Any) -> bool | None:
        return getattr(entry, "is_proper", True)


def require_likelihood(model: Any, function: str) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"{function} needs a bj.Model, which has a likelihood apart from its prior, but got a "
            f"{type(model).__name__}."
            + (" Call its own method instead." if hasattr(model, function) else "")
            + (" Give it the model before marginalize." if hasattr(model, "base") else "")
        )
    return model


def _check_observations(law: Distribution, y: np.ndarray) -> tuple[np.ndarray, str] | None:
    """Refuse observations that no value of the parameters could produce.

    Returns any that lie on an end of a continuous support, and that support in words.
    """
    family = type(law).__name__
    if not (known := np.isfinite(y)).all():
        raise ValueError(f"data['y'] has {first_offender(y, known)}. Remove or fill in that row.")
    valid = (y == np.floor(y)) | (not law.is_discrete)
    if isinstance(support := law.support, Interval):
        for bound, holds in zip(support.bounds, (np.greater_equal, np.less_equal), strict=True):
            valid = valid if is_traced(bound) else valid & holds(y, np.asarray(bound))
    if not valid.all():
        raise ValueError(
            f"data['y'] has {first_offender(y, valid)}, which {family} cannot produce."
        )
    if law.is_discrete or not isinstance(support, Interval | Simplex):
        return None
    if isinstance(support, Simplex):
        return ((y == 0).any(-1), "positive shares") if (y == 0).any() else None
    lower, upper = (np.nan if is_traced(x) else np.asarray(x) for x in support.bounds)
    on_edge = (y == lower) | (y == upper)
    return (on_edge, f"from {np.min(lower):g} to {np.max(upper):g}") if on_edge.any() else None
