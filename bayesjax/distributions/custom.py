"""A scalar family from a log density that the user writes."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.nodes import count_nodes, find_cuts, interval_nodes, line_nodes
from ..numerics.special import log_sum_exp
from ..tracing.inputs import NUMBER, Array, ArrayLike, is_traced
from ..tracing.program import Frozen
from .supports import Interval, real
from .univariate import Point, Univariate

NO_DRAWS = (
    "The density of a Custom does not add up to 1, so it has no quantiles to draw from. It may "
    "lack a constant, or hold a point mass, as for censoring. Give it sample=, for one draw."
)


def atoms(law: Any, support: Interval | None = None) -> tuple[Array, Array]:
    """Points on a new first axis, and log weights by which a density there sums to its integral.

    The sum is over the law's support, or the part of it that is given.
    """
    support = law.support if support is None else support
    fixed, within = jax.lax.stop_gradient((law, support))
    shape = np.broadcast_shapes(law.batch_shape, *map(np.shape, support.bounds))
    if law.is_discrete:
        return count_nodes(lambda x: fixed._log_prob(x, False), shape, *support.bounds)

    def on_line(free: Array) -> Array:
        return fixed._log_prob(within.constrain(free)) + within.log_slope(free)

    free, log_weights = line_nodes(on_line, shape)
    usable = jnp.isfinite(on_line(free))
    free = jnp.where(usable, free, free[:1])
    log_weights = jnp.where(usable, log_weights + support.log_slope(free), -jnp.inf)
    return support.constrain(free), log_weights


def masses(law: Any, points: Array, log_weights: Array) -> Array:
    """The probabilities of `atoms`; NaN if they do not sum to 1."""
    each = jnp.exp(law._log_prob(points, False) + log_weights)
    return each * jnp.where(jnp.abs(each.sum(0) - 1) < 1e-6, 1.0, jnp.nan)


def _log_total(logs: Array) -> Array:
    return log_sum_exp(jnp.moveaxis(logs, 0, -1))


def _normalised(below: Array, above: Array) -> tuple[Array, Array]:
    """Two log tails; NaN if they do not add up to 1."""
    total = jnp.logaddexp(below, above)
    total *= jnp.where(jnp.abs(total) < 1e-6, 1.0, jnp.nan)
    return below - total, above - total


class Custom(Univariate):
    """A scalar distribution with a log density of your own, for a likelihood or a prior.

    Tails, moments and Fisher information come from sums or quadrature, good to about 1e-8 for a
    smooth density with up to four peaks. They are NaN if the density does not add up to 1.

    Args:
        log_prob: `(y, *parameters) -> log density`, with all constants, for single numbers.
        parameters: Arrays that broadcast to the batch shape.
        support: Such as `bj.positive()` or `bj.bounded(0, trials)`.
        discrete: Whether the values are whole numbers, 0 or more.
        sample: `(key, *parameters) -> one draw`. Without it, draws come from the quantiles, slowly.

    >>> def weibull(y, k):
    ...     return jnp.log(k) + (k - 1) * jnp.log(y) - y**k
    >>> print(f"{bj.Custom(weibull, 2.0, support=bj.positive()).mean():.6f}")
    0.886227
    """

    parameters: tuple[Array, ...]
    lower: Array
    upper: Array
    density: Frozen = eqx.field(static=True)
    sampler: Frozen | None = eqx.field(static=True)
    discrete: bool = eqx.field(static=True)
    _pieces: ClassVar[int] = 4

    def __init__(
        self,
        log_prob: Callable[..., Array],
        *parameters: ArrayLike,
        support: Interval | None = None,
        discrete: bool = False,
        sample: Callable[..., Array] | None = None,
    ) -> None:
        support = real() if support is None else support
        if not callable(log_prob) or not isinstance(support, Interval):
            raise TypeError(
                "Custom takes a function (y, *parameters), then the parameters, and as its support "
                "bj.real(), bj.positive() or bj.bounded(lower, upper)."
            )
        lower = 0.0 if discrete and support.lower is None else support.lower
        given = {f"parameter {i}": x for i, x in enumerate(parameters or [0.0], 1)}
        given |= {k: x for k, x in [("lower", lower), ("upper", support.upper)] if x is not None}
        arrays = self._checked(**{name: (x, NUMBER) for name, x in given.items()})
        found = dict(zip(given, arrays, strict=True))
        self.lower, self.upper = found.pop("lower", None), found.pop("upper", None)
        self.parameters, self.discrete = tuple(found.values()), discrete
        numbers = [np.float64(1)] * len(parameters)
        self.density = Frozen(log_prob, "log_prob", np.float64(1), *numbers)
        self.sampler = sample and Frozen(sample, "sample", np.zeros(2, np.uint32), *numbers)

    @property
    def is_discrete(self) -> bool:
        return self.discrete

    @property
    def support(self) -> Interval:
        return Interval(self.lower, self.upper, shape=self.batch_shape)

    def __repr__(self) -> str:
        return f"Custom({len(self.parameters)} parameters, batch shape {self.batch_shape})"

    def _log_density(self, x: Array) -> Array:
        return jnp.vectorize(self.density)(x, *self.parameters)

    def _on_line(self, free: Array) -> Array:
        """The log density of the unconstrained coordinate."""
        return self._log_prob(self.support.constrain(free)) + self.support.log_slope(free)

    def _basins(self) -> tuple[Array, Array]:
        """The ends, on a new first axis, of stretches of that coordinate with one peak each."""
        cuts = find_cuts(jax.lax.stop_gradient(self)._on_line, self.batch_shape, self._pieces - 1)
        far = jnp.full_like(cuts[:1], jnp.inf)
        return jnp.concatenate([-far, cuts]), jnp.concatenate([cuts, far])

    def _nodes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return interval_nodes(jax.lax.stop_gradient(self)._on_line, lower, upper)

    def _log_mass(self, lower: Array, upper: Array) -> Array:
        """Between two unconstrained coordinates, or over the counts from one to another."""
        if self.discrete:
            counts, log_weights = atoms(self, Interval(lower, upper, shape=()))
            return _log_total(self._log_prob(counts, False) + log_weights)
        free, log_weights = self._nodes(lower, upper)
        return _log_total(self._on_line(free) + log_weights)

    def _atoms(self) -> tuple[Array, Array]:
        """`atoms`, for each peak."""
        if self.discrete:
            return atoms(self)
        free, log_weights = (x.reshape(-1, *self.batch_shape) for x in self._nodes(*self._basins()))
        return self.support.constrain(free), log_weights + self.support.log_slope(free)

    def _free_tails(self) -> Callable[[Array], tuple[Array, Array]]:
        """The tails of a continuous law as a function of the unconstrained coordinate."""
        starts, ends = self._basins()
        parts = starts, ends, self._log_mass(starts, ends)
        starts, ends, wholes = (jnp.moveaxis(x, 0, -1) for x in parts)

        def tails(free: Array) -> tuple[Array, Array]:
            is_before, is_after = ends <= free[..., None], starts > free[..., None]
            start = jnp.where(is_before, ends, -jnp.inf).max(-1)
            end = jnp.where(is_after, starts, jnp.inf).min(-1)
            free = jnp.broadcast_to(free, start.shape)
            partial = self._log_mass(jnp.stack([start, free]), jnp.stack([free, end]))
            others = jnp.where(jnp.stack([is_before, is_after]), wholes, -jnp.inf)
            return _normalised(*log_sum_exp(jnp.concatenate([others, partial[..., None]], -1)))

        return tails

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        if self.discrete:
            return _normalised(self._log_mass(self.lower, x), self._log_mass(x + 1, self.upper))
        return self._free_tails()(self.support.unconstrain(x))

    def _locator(self) -> Callable[[Array], Point]:
        if self.discrete:
            return super()._locator()
        tails = self._free_tails()

        def locate(free: Array) -> Point:
            log_density = self._log_prob(self.support.constrain(free))
            return Point(log_density, self.support.log_slope(free), *tails(free))

        return locate

    def _guess(self, p: Array, q: Array) -> tuple[Array, Array]:
        points, log_weights = self._atoms()
        weights = masses(self, points, log_weights)
        free = points if self.discrete else self.support.unconstrain(points)
        free, weights = jax.lax.sort(
            (jnp.where(weights > 1e-15, free, 0.0), weights), 0, num_keys=1
        )
        scale = jnp.sum(weights * jnp.abs(free - jnp.sum(weights * free, 0)), 0)
        through, free = (
            jnp.moveaxis(x, 0, -1) for x in (jnp.cumsum(weights, 0) - weights / 2, free)
        )
        guess = jnp.vectorize(jnp.interp, signature="(),(n),(n)->()")(
            jnp.clip(p, 1e-12, 1 - 1e-12), through, free
        )
        return guess, 1.0 if self.discrete else scale

    def sample(self, key: Array, shape: Any = ()) -> Array:
        draws = super().sample(key, shape)
        if not is_traced(draws) and self.sampler is None and np.isnan(draws).any():
            raise ValueError(NO_DRAWS)
        return draws

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        if self.sampler is None:
            p = jax.random.uniform(key, shape)
            return self._quantile(p, 1 - p)
        signature = "(two)" + ",()" * len(self.parameters) + "->()"
        keys = jax.random.bits(key, (*shape, 2), jnp.uint32)
        return jnp.vectorize(self.sampler, signature=signature)(keys, *self.parameters)

    def _moment(self, centre: Array, power: int) -> Array:
        points, log_weights = self._atoms()
        weights = masses(self, points, log_weights)
        terms = weights * jnp.where(weights > 0, points - centre, 0.0) ** power
        # A moment that does not exist is dominated by the points of least probability.
        remote = jnp.sum(jnp.where(weights < 1e-15, jnp.abs(terms), 0.0), 0)
        endless = remote > 1e-3 * jnp.sum(jnp.abs(terms), 0)
        return jnp.where(endless, jnp.inf if power == 2 else jnp.nan, jnp.sum(terms, 0))

    def _mean(self) -> Array:
        return self._moment(0.0, 1)

    def _var(self) -> Array:
        return self._moment(self._mean(), 2)

    def _turns(self) -> Array:
        return self._find_turns()

    def _grid(self) -> Array:
        return self._landmarks(np.concatenate([[1e-9, 1e-6, 1e-3], np.linspace(0.005, 0.49, 30)]))

    def _mode(self) -> Array:
        return self._find_mode()
