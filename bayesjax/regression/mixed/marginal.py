"""REML for any covariance: the likelihood of Y ~ N(Xβ, V(ψ)) with β integrated out."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ...distributions.base import Distribution
from ...distributions.supports import Interval, Support
from ...inference.fit import Fit
from ...inference.modes import mle
from ...inference.result import Result
from ...models.data import Data
from ...models.model import Landscape, LogDensity, Params, call
from ...models.priors import Flat
from ...numerics.estimate import show
from ...numerics.linalg.dense import cholesky, solve_lower
from ...numerics.special import LOG_2PI
from ...tracing.inputs import FINITE, Array, ArrayLike, as_float, checked, is_traced
from ..design import independent_root

MAX_ROWS = 5000


class WithPriors(LogDensity):
    """A log likelihood as one function, whose parameters each have a prior or a bare support."""

    labelled: tuple[tuple[str, tuple[str, ...]], ...] = eqx.field(static=True)

    def __init__(
        self, function: Callable[..., Array], parameters: Mapping[str, Any], labels: Any = ()
    ) -> None:
        super().__init__(function, parameters)
        self.labelled = tuple(dict(labels).items())

    @property
    def labels(self) -> Mapping[str, tuple[str, ...]]:
        return dict(self.labelled)

    def landscape(self, with_prior: bool) -> Landscape:
        return "smooth"

    def _check_entry(self, name: str, entry: Any) -> Any:
        if not isinstance(entry, Support | Flat | Distribution) or getattr(
            entry, "is_discrete", False
        ):
            raise TypeError(
                f"{name!r} needs a continuous prior, or a support such as bj.positive(), "
                f"but has {entry!r}."
            )
        return Flat(entry) if isinstance(entry, Support) else entry

    def terms(self, params: Params, entries: list, data: Data) -> tuple[dict[str, Array], Any]:
        priors = self.log_priors(params, entries)
        return priors | {"The log likelihood": self._log_likelihood(params, data)}, None

    def _log_likelihood(self, params: Params, data: Data) -> Array:
        return self.function(params)

    def is_proper(self, entry: Any) -> bool | None:
        return getattr(entry, "is_proper", True)


def require_within(name: str, prior: Any, allowed: Any) -> None:
    """Refuse a prior for one number that reaches beyond the values that it can take."""
    support = getattr(prior, "support", prior)
    if not isinstance(support, Interval) or support.shape:
        raise TypeError(
            f"The prior of {name!r} must be a distribution of one number, not {prior!r}."
        )
    (least, most), (lower, upper) = allowed.bounds, support.bounds
    if not is_traced(allowed, support) and (
        float(lower) < float(least) or float(upper) > float(most)
    ):
        raise ValueError(
            f"The prior of {name!r} must lie between {least} and {most}, but is {prior!r}."
        )


def check_method(method: str) -> bool:
    """Whether it is REML."""
    if method not in ("reml", "ml"):
        raise ValueError(f"method must be 'reml' or 'ml', but is {method!r}.")
    return method == "reml"


def integrates_scales(scales: str) -> bool:
    if scales not in ("integrated", "fixed"):
        raise ValueError(f"scales must be 'integrated' or 'fixed', but is {scales!r}.")
    return scales == "integrated"


class MarginalFit(Result):
    """The maximum of a `MarginalLikelihood`.

    Attributes:
        criterion: -2 times the log likelihood there.
        coef: The generalised least squares estimate of β; `coef_cov` is its covariance.
        mode: The search's own result, with `on_boundary` and `diagnostics`.
    """

    criterion: Array
    coef: Array
    coef_cov: Array
    mode: Fit

    @property
    def params(self) -> Params:
        return self.mode.params

    @property
    def se(self) -> Array:
        return jnp.diagonal(self.coef_cov, 0, -2, -1) ** 0.5

    def _problems(self) -> list[str]:
        return self.mode._problems()

    def __repr__(self) -> str:
        return f"{show(self, criterion=self.criterion)[:-1]}, coef={self.coef}, {self.mode})"


class MarginalLikelihood(WithPriors):
    """log ∫ N(y; Xβ, V(ψ)) dβ as a `LogDensity` for ψ, whose data are y or a dict with a "y".

    Args:
        x: The design, (n, p), with n at most 5,000, since V is dense.
        covariance: `params -> V`, or `(params, data) -> V`, in pure JAX.
        parameters: For each entry of ψ a support, such as `bj.positive()`, or a prior.

    >>> x, supports = np.ones(4), {"v": bj.positive()}
    >>> model = bj.MarginalLikelihood(x, lambda p: p["v"] * np.eye(4), supports)
    >>> print(f"{model.fit([1, 2, 3, 6]).params['v']:.6f}")  # the sample variance
    4.666667
    """

    x: Array
    reml: bool = eqx.field(static=True)

    def __init__(
        self, x: ArrayLike, covariance: Callable[..., Array], parameters: Mapping[str, Any]
    ) -> None:
        super().__init__(covariance, parameters)
        x = checked(x, "x", FINITE)
        self.x, self.reml = x[:, None] if x.ndim == 1 else x, True
        if self.x.ndim != 2 or not self.x.shape[1] < len(x) <= MAX_ROWS:
            raise ValueError(
                f"x must have more rows than columns, and at most {MAX_ROWS:,}, but has shape "
                f"{x.shape}. bj.mixed_model and bj.smooth take more."
            )
        if not is_traced(x):
            independent_root(
                np.asarray(self.x), tuple(f"x[:, {j}]" for j in range(self.x.shape[1]))
            )

    def _regress(self, params: Params, data: Data) -> tuple[Array, Array, Array]:
        """The log likelihood, the estimate of β and its covariance."""
        (rows, size), v = self.x.shape, as_float(call(self.function, params, data, self.names), "V")
        if np.shape(data.observations) != (rows,) or v.shape != (rows, rows):
            raise ValueError(
                f"x has {rows} rows, so y must have shape ({rows},) and V ({rows}, {rows}), but "
                f"they have {np.shape(data.observations)} and {v.shape}."
            )
        # An orthonormal design and a response without its bulk leave nothing to cancel.
        (basis, upper), y = jnp.linalg.qr(self.x), as_float(data.observations, "y")
        shift, root = basis.T @ y, cholesky(v)
        x, y = solve_lower(root, basis), solve_lower(root, y - basis @ shift)
        half = solve_lower(inner := cholesky(x.T @ x), jnp.eye(size))
        beta, back = half.T @ (half @ (x.T @ y)), solve_lower(upper.T, jnp.eye(size)).T
        total = (
            jnp.log(jnp.diagonal(root)).sum() + (jnp.sum((y - x @ beta) ** 2) + rows * LOG_2PI) / 2
        )
        if self.reml:
            total += (
                jnp.log(abs(jnp.diagonal(inner) * jnp.diagonal(upper))).sum() - size * LOG_2PI / 2
            )
        return -total, back @ (beta + shift), back @ half.T @ half @ back.T

    def _log_likelihood(self, params: Params, data: Data) -> Array:
        return self._regress(params, data)[0]

    def landscape(self, with_prior: bool) -> Landscape:
        return "unknown"

    def is_proper(self, entry: Any) -> bool | None:
        return None  # the evidence also holds the flat prior of β

    def log_likelihood(self, params: Params, data: Any) -> Array:
        """The log marginal likelihood, with all constants; NaN where V is not positive definite."""
        return self._log_likelihood({k: as_float(v, k) for k, v in params.items()}, Data(data))

    def fit(
        self,
        data: Any,
        *,
        method: Literal["reml", "ml"] = "reml",
        init: Mapping[str, Any] | None = None,
    ) -> MarginalFit:
        """The maximum over ψ, which ignores any priors. With "ml", β is maximised too."""
        model = copy.copy(self)
        object.__setattr__(model, "reml", check_method(method))
        mode = mle(model, data, init=init)
        _, coef, cov = model._regress(mode.params, Data(data))
        return MarginalFit(mode.ok, -2 * mode.log_density, coef, cov, mode)
