"""Generalised linear models from a formula and a data frame."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..distributions.families.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from ..distributions.families.multivariate import MultivariateNormal
from ..distributions.families.positive import Exponential, LogNormal
from ..distributions.families.real import Normal, normal_tails
from ..distributions.supports import positive, real
from ..models.binding import Layout
from ..models.model import Landscape, Model, Params
from ..models.priors import Flat, Jeffreys
from ..numerics.special import log1mexp
from ..tracing.inputs import COUNT, Array, checked, require
from .design import Design, independent_root
from .formula import has_bar, read_names, split_formula
from .frames import Frame, Table, read_table
from .response import Response, RowArguments

_PRIOR_SD = 2.5
COEFFICIENTS = "(coefficients)"


def _from_probit(eta: Array) -> Array:
    return jnp.subtract(*normal_tails(eta))


def _from_cloglog(eta: Array) -> Array:
    return jnp.where(eta < -40, eta, log1mexp(-jnp.exp(jnp.maximum(eta, -40))) + jnp.exp(eta))


# For each family its links, the default first, as maps to its own parameter.
LINKS: Mapping[str, Mapping[str, Callable[[Array], Array]]] = frozendict(
    gaussian=frozendict(identity=lambda eta: eta),
    binomial=frozendict(logit=lambda eta: eta, probit=_from_probit, cloglog=_from_cloglog),
    poisson=frozendict(log=jnp.exp),
    negative_binomial=frozendict(log=jnp.exp),
)


class Family(NamedTuple):
    name: str
    link: str

    @classmethod
    def of(cls, name: str, link: str | None, known: Any = tuple(LINKS)[:3]) -> Family:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"family must be one of {list(known)}, but is {name!r}.")
        if link not in (None, *LINKS[name]):
            raise ValueError(
                f"The link of {name} must be one of {list(LINKS[name])}, not {link!r}."
            )
        return cls(name, link or next(iter(LINKS[name])))

    def law(self, eta: Array, trials: Array = None, sigma: Array = None) -> Distribution:
        value = LINKS[self.name][self.link](eta)
        if self.name == "binomial":
            return Bernoulli(logits=value) if trials is None else Binomial(trials, logits=value)
        if self.name == "negative_binomial":
            return NegativeBinomial(sigma, mean=value)
        return Normal(value, sigma) if self.name == "gaussian" else Poisson(value)

    def observations(self, response: Response, table: Table) -> tuple[Array, Array]:
        """The response, checked; and the trials, or None if there is one in each row."""
        text, columns, trials = response.text, response.values, table.arguments.get("trials")
        y, width = columns[:, 0], columns.shape[1]
        if self.name != "binomial" and response.coding:
            raise TypeError(f"The response {text!r} holds labels, which needs family='binomial'.")
        if (width > 1) + (trials is not None) > (self.name == "binomial") or width > 2:
            raise ValueError(
                "The response must be one column. Only a binomial one has trials, given either "
                "as trials= or by cbind(successes, failures)."
            )
        if self.name != "gaussian":
            checked(columns if width > 1 else y, f"The response {text!r}", COUNT)
        trials = columns.sum(1) if width > 1 else trials
        if self.name == "binomial":
            limit = 1 if trials is None else checked(trials, "trials", COUNT)
            require(y <= limit, y, f"{text!r} must not exceed its trials, which trials= gives")
        return y, trials


class _Recipe:
    """What turns a frame into arrays, and parameters into a law. It is compared by identity."""

    def __init__(
        self, design: Design, family: Family, response: Response, arguments: RowArguments
    ) -> None:
        self.design, self.family, self.arguments = design, family, arguments
        self.left, self.coding = response.text, response.coding
        name = "sigma" if family.name == "gaussian" else "shape"
        self.sigma = name + "_" * (name in design.names)

    def law(self, params: Params, data: Mapping[str, Array]) -> Distribution:
        names = self.design.names
        beta = (
            params[COEFFICIENTS]
            if COEFFICIENTS in params
            else jnp.stack([params[name] for name in names])
        )
        return _law(self.family, beta, params.get(self.sigma), *map(data.get, _INPUTS))

    def encode(self, frame: Any) -> dict[str, Array]:
        table = self.arguments.read(Frame.of_new_rows(frame), self.design.columns)
        trials = table.arguments.get("trials")
        trials = None if trials is None else checked(trials, "trials", COUNT)
        return _inputs(table, *self.design.apply(table), trials)


_INPUTS = "design", "offset", "trials"


@jax.jit(static_argnums=0)
def _law(family: Family, beta: Array, sigma: Array, x: Array, offset: Array, trials: Array) -> Any:
    return family.law(x @ beta if offset is None else x @ beta + offset, trials, sigma)


def _inputs(table: Table, x: Array, offset: Array, trials: Array) -> dict[str, Array]:
    offset = offset + table.arguments.get("offset", 0.0)
    require(np.isfinite(offset), offset, "The offset must be finite")
    found = zip(_INPUTS, [x, offset if offset.any() else None, trials], strict=True)
    return {name: value for name, value in found if value is not None}


class GLM(Model):
    """A `Model` whose parameters are named by its formula, and which takes new frames as data."""

    recipe: _Recipe = eqx.field(static=True)
    has_weak_prior: bool = eqx.field(static=True)

    def __init__(self, prior: Any, recipe: _Recipe, has_weak_prior: bool) -> None:
        super().__init__(prior, recipe.law)
        self.coefficients = tuple(name for name in self.names if name != recipe.sigma)
        self.recipe, self.has_weak_prior = recipe, has_weak_prior

    @property
    def labels(self) -> Mapping[str, tuple[str, ...]]:
        # One vector serves inside, since a parameter for each column would compile slowly.
        return {COEFFICIENTS: self.recipe.design.names} if COEFFICIENTS in self.names else {}

    @property
    def notes(self) -> tuple[str, ...]:
        return (self.recipe.coding,) if self.recipe.coding else ()

    def landscape(self, with_prior: bool) -> Landscape:
        """The likelihood is log-concave, if a Gaussian's is taken in β / σ and 1 / σ."""
        is_concave = self.recipe.family.name != "negative_binomial"
        return "unimodal" if is_concave and (self.has_weak_prior or not with_prior) else "smooth"

    def guess(self, data: Any) -> np.ndarray | None:
        """Least squares, since a Gaussian's search from β = 0 and σ = 1 depends on the units."""
        if self.recipe.family.name != "gaussian" or not self.has_weak_prior:
            return None
        x, y = np.asarray(data["design"], float), np.asarray(data["y"], float)
        y, gram = y - np.asarray(data.get("offset", 0.0)), x.T @ x
        lengths = np.sqrt(np.diagonal(gram))
        if not (lengths > 0).all():
            return None
        beta = np.linalg.lstsq(gram / np.outer(lengths, lengths), y @ x / lengths)[0] / lengths
        sigma = np.std(y - x @ beta)
        return np.append(beta, np.log(sigma)) if sigma > 1e-9 * np.std(y) > 0 else None

    def encode(self, data: Any) -> Any:
        is_encoded = isinstance(data, Mapping) and np.ndim(data.get("design", 0)) == 2
        return data if is_encoded else self.recipe.encode(data)

    def __repr__(self) -> str:
        recipe = self.recipe
        return f"GLM({recipe.left} ~ {recipe.design.text}, {', '.join(recipe.family)})"


def default_prior(family: Family, data: dict[str, Array]) -> tuple[MultivariateNormal, float]:
    """Each orthogonal direction of the linear predictor gets the same sd; and that sd's unit."""
    x, y, offset = data["design"], data["y"], data.get("offset", np.zeros(1))
    level, unit = -offset.mean(), 1.0
    if family.name == "gaussian":
        level, unit = np.mean(y - offset), np.std(y - offset) or np.abs(y).max() or 1.0
    elif family.link == "log":
        level = np.log((y.sum() + 0.5) / len(y)) - np.log(np.mean(np.exp(offset)))
    # With the columns reversed, the inverse of the factor is lower triangular.
    both = np.linalg.qr(np.column_stack([x[:, ::-1], np.full(len(y), level)]), mode="r")
    both = (both * np.sign(np.diagonal(both))[:, None])[: x.shape[1]]
    inverse = np.tril(np.linalg.inv(both[:, :-1])[::-1, ::-1])
    root = _PRIOR_SD * unit * np.sqrt(len(y)) * inverse
    return MultivariateNormal(inverse @ both[::-1, -1], cholesky=root), unit


def _prior(choice: Any, recipe: _Recipe, data: dict[str, Array]) -> Any:
    names = recipe.design.names
    supports = {COEFFICIENTS: real(len(names))}
    supports |= (
        {recipe.sigma: positive()}
        if recipe.family.name in ("gaussian", "negative_binomial")
        else {}
    )
    if choice == "jeffreys":
        return Jeffreys(supports, blocks="each")
    if choice == "flat":
        return {name: Flat(support) for name, support in supports.items()}
    if not (choice == "default" or isinstance(choice, Mapping | Distribution)):
        raise ValueError(
            "prior must be 'default', 'flat', 'jeffreys', one distribution for the coefficients or "
            f"a dict of them by name, but is {choice!r}."
        )
    coefficients, unit = default_prior(recipe.family, data)
    spread = Exponential(1 / unit) if recipe.family.name == "gaussian" else LogNormal(1, 2)
    prior: dict[str, Any] = dict(zip(supports, [coefficients, spread], strict=False))
    if isinstance(choice, Distribution):
        prior[COEFFICIENTS] = choice if choice.draw_shape else choice._broadcast((len(names),))
        if prior[COEFFICIENTS].draw_shape != (len(names),):
            raise ValueError(f"prior has shape {choice.draw_shape}, for the columns {list(names)}.")
    elif isinstance(choice, Mapping):
        if set(choice) - {recipe.sigma}:
            prior = dict(zip(names, prior.pop(COEFFICIENTS).marginals(), strict=True)) | prior
        for name in set(choice) - set(prior):
            Layout(tuple(prior), ()).require(name)
        prior |= choice
    return prior


def glm(
    formula: str,
    frame: Any,
    family: Literal["gaussian", "binomial", "poisson", "negative_binomial"] = "gaussian",
    *,
    link: str | None = None,
    trials: Any = None,
    offset: Any = None,
    prior: Any = "default",
    missing: Literal["error", "drop"] = "error",
) -> tuple[GLM, dict[str, Array]]:
    """A regression as a `Model` and its data, for any route. Parameters are named by their terms.

    Args:
        formula: Such as "dead ~ dose * sex + offset(log(time))". Text and categories are factors,
            with their first level as the baseline; `C(x)` makes one of numbers.
        frame: pandas, Polars, or a dict of columns.
        link: For a binomial, "logit", "probit" or "cloglog".
        trials: For a binomial, a column's name, a number or an array.
        offset: The same, to add to the linear predictor.
        prior: "default" is weak, and blind to the units and coding of the columns. Or "flat",
            "jeffreys", one distribution for the coefficients, or a dict of some by name.
        missing: Whether a missing value in a column that is used is an error, or drops its row.

    >>> model, data = bj.glm("y ~ x", {"x": [0, 0, 1, 1], "y": [3, 5, 30, 50]}, "poisson")
    >>> print(f"{bj.mle(model, data).params['x']:.6f}")
    2.302585
    """
    kind, (left, right) = Family.of(family, link, LINKS), split_formula(formula)
    if has_bar(right):
        raise ValueError("glm has no group effects, such as (1 | g). Use bj.mixed_model.")
    frame, arguments = Frame(frame), {"trials": trials, "offset": offset}
    table = read_table(frame, read_names([left, right], frame.names), arguments, missing)
    response = Response(left, table)
    y, counts = kind.observations(response, table)
    named = [x for x in arguments.values() if isinstance(x, str)]
    design = Design(right, table, exclude=[*response.expression.names, *named])
    x, shift = design.fit(table)
    if not design.names:
        raise ValueError(f"The formula {formula!r} has no term with a coefficient.")
    independent_root(x, design.names)
    recipe = _Recipe(design, kind, response, RowArguments(arguments, table, response))
    data = {**_inputs(table, x, shift, counts), "y": y}
    return GLM(
        _prior(prior, recipe, data), recipe, isinstance(prior, str) and prior != "jeffreys"
    ), data
