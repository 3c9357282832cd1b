"""Integrals over two independent continuous distributions, by quadrature."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.quadrature import log_integral, over_batch
from ..numerics.special import log1mexp, safe_log
from ..tracing.inputs import Array, broadcast
from .supports import Interval
from .univariate import Point, Univariate, normal_score

# Tail probabilities whose quantiles outline a distribution for quadrature.
OUTLINE = np.array([1e-12, 1e-4, 0.1])


def locate_in(law: Univariate, guide: Univariate) -> Callable[[Array], Point]:
    """`law` as a function of the free coordinate of `guide`."""
    if _share_coordinate(law, guide):
        return law._locator()  # exact even where the value would round to a bound

    def locate(free: Array) -> Point:
        x = guide._from_free(free)
        return Point(law._log_prob(x), None, *law._log_tails(x))

    return locate


def _share_coordinate(law: Univariate, guide: Univariate) -> bool:
    bounds = [(each.support.lower, each.support.upper) for each in (law, guide)]
    return all(isinstance(x, float | None) for x in sum(bounds, ())) and bounds[0] == bounds[1]


def outline(law: Univariate, guide: Univariate) -> Array:
    """Where either distribution changes, in the free coordinate of `guide`."""
    marks = law._landmarks(OUTLINE)
    if not _share_coordinate(law, guide):
        marks = guide.support.unconstrain(law._from_free(marks))
    return jnp.concatenate([marks, guide._landmarks(OUTLINE)])


def complete_tails(lower: Array, upper: Array) -> tuple[Array, Array]:
    """Two log probabilities that sum to 1, the larger recomputed from the more exact smaller."""
    rest = log1mexp(jnp.minimum(lower, upper))
    return jnp.where(lower < upper, lower, rest), jnp.where(lower < upper, rest, upper)


def for_each_pair(function: Callable[..., Any], *laws: Any, x: Array = None) -> Any:
    """Apply a function of single distributions, and of a number `x`, across their batches."""
    shape = np.broadcast_shapes(*(law.batch_shape for law in laws), np.shape(x))
    numbers = [] if x is None else [jnp.broadcast_to(x, shape)]
    return over_batch(function, shape, *(law._broadcast(shape) for law in laws), *numbers)


def log_order(first: Univariate, second: Univariate) -> tuple[Array, Array]:
    """log P(first <= second) and log P(first > second)."""

    def integrand(laws: tuple[Univariate, Univariate], free: Array) -> Array:
        here, other = laws[1]._locator()(free), locate_in(*laws)(free)
        return here.log_density + here.log_slope + jnp.stack([other.log_cdf, other.log_sf])

    def one(*laws: Univariate) -> tuple[Array, Array]:
        logs = log_integral(integrand, laws, outline(*laws))
        return complete_tails(*(logs - jnp.logaddexp(*logs)))

    return for_each_pair(one, first, second)


def require_continuous(law: Any, name: str) -> None:
    if not isinstance(law, Univariate) or law.is_discrete:
        raise TypeError(f"{name} must be a continuous scalar distribution, but is {law!r}.")


class Combination(Univariate):
    """A function of two independent variables that rises with the first."""

    first: Univariate
    second: Univariate
    _pieces: ClassVar[int] = 3

    def __init__(self, first: Univariate, second: Univariate) -> None:
        laws = {"first": first, "second": second}
        for name, law in laws.items():
            require_continuous(law, f"{type(self).__name__}'s {name} argument")
        shapes = {name: np.broadcast_to(0.0, law.batch_shape) for name, law in laws.items()}
        shape = broadcast(**shapes)[0].shape
        self.first, self.second = first._broadcast(shape), second._broadcast(shape)

    @property
    def draw_shape(self) -> tuple[int, ...]:
        return self.first.batch_shape

    @staticmethod
    @abc.abstractmethod
    def _combine(first: Array, second: Array) -> Array: ...

    @abc.abstractmethod
    def _first_at(self, x: Array, free: Array) -> Point:
        """The first variable where the result is x and the second has this free coordinate.

        The point's `log_slope` is that of the first variable in x.
        """

    def _integrate(self, x: Array, parts: Callable[[Point], list[Array]]) -> Array:
        def integrand(args: tuple[Combination, Array], free: Array) -> Array:
            here = args[0].second._locator()(free)
            return (
                here.log_density
                + here.log_slope
                + jnp.stack(parts(args[0]._first_at(args[1], free)))
            )

        def one(law: Combination, x: Array) -> Array:
            first, second = law.first, law.second
            marks = jnp.append(
                first._from_free(first._landmarks(OUTLINE)), jnp.array(first.support.bounds)
            )
            marks = second.support.unconstrain(law._combine(marks, x))
            return log_integral(integrand, (law, x), jnp.append(marks, second._landmarks(OUTLINE)))

        return jnp.moveaxis(for_each_pair(one, self, x=x), -1, 0)

    def _log_density(self, x: Array) -> Array:
        return self._integrate(x, lambda point: [point.log_density + point.log_slope])[0]

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        return complete_tails(*self._integrate(x, lambda point: [point.log_cdf, point.log_sf]))

    def _guess(self, p: Array, q: Array) -> tuple[Array, Array]:
        def rough(z: Array) -> Array:
            # Each variable takes an equal share of the normal score.
            p, q = jax.scipy.special.ndtr(z / 2**0.5), jax.scipy.special.ndtr(-z / 2**0.5)
            first = self.first._from_free(self.first._guess(p, q)[0])
            second = self.second._from_free(self.second._guess(q, p)[0])
            free = self.support.unconstrain(self._combine(first, second))
            return jnp.nan_to_num(free, nan=jnp.nan, posinf=700.0, neginf=-700.0)

        z = jnp.broadcast_to(normal_score(p, q), np.broadcast_shapes(p.shape, self.batch_shape))
        guess, above, below = rough(jnp.stack([z, jnp.full_like(z, 0.3), jnp.full_like(z, -0.3)]))
        is_line = self.support.lower is None and self.support.upper is None
        return guess, above - below if is_line else jnp.minimum(above - below, 1.0)

    def _free_range(self) -> tuple[Array, Array]:
        # Quadrature cannot resolve the density at an infinite distance.
        lowest, _, highest = self._landmarks(np.array([1e-16]))
        return lowest, highest

    def _turns(self) -> Array:
        return self._find_turns()

    def _mode(self) -> Array:
        return self._find_mode()

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        keys = jax.random.split(key)
        return self._combine(
            self.first._sample(keys[0], shape), self.second._sample(keys[1], shape)
        )


class Difference(Combination):
    """The distribution of `first - second`, for independent continuous variables."""

    @property
    def support(self) -> Interval:
        a, b = self.first.support, self.second.support
        lower = None if a.lower is None or b.upper is None else a.lower - b.upper
        upper = None if a.upper is None or b.lower is None else a.upper - b.lower
        return Interval(lower, upper, shape=self.batch_shape)

    @staticmethod
    def _combine(first: Array, second: Array) -> Array:
        return first - second

    def _first_at(self, x: Array, free: Array) -> Point:
        value = x + self.second._from_free(free)
        return Point(self.first._log_prob(value), 0.0, *self.first._log_tails(value))

    def _mean(self) -> Array:
        return self.first._mean() - self.second._mean()

    def _var(self) -> Array:
        return self.first._var() + self.second._var()


class Ratio(Combination):
    """The distribution of `first / second`, for independent positive variables.

    Its moments are infinite where those of 1 / second are, as under a Gamma or Beta shape of 1 or
    less. An average of draws would hide that.
    """

    def __check_init__(self) -> None:
        for law in (self.first, self.second):
            if not (isinstance(law.support.lower, float) and law.support.lower == 0):
                raise ValueError(
                    f"Ratio needs families that begin at 0, such as Beta, not {law!r}."
                )

    @property
    def support(self) -> Interval:
        return Interval(0.0, None, shape=self.batch_shape)

    @staticmethod
    def _combine(first: Array, second: Array) -> Array:
        return first / second

    def _first_at(self, x: Array, free: Array) -> Point:
        is_log = self.second.support.upper is None
        log_second = free if is_log else -jax.nn.softplus(-free)
        if self.first.support.upper is None:  # all in logarithms, where nothing underflows
            point = self.first._locator()(jnp.clip(safe_log(x) + log_second, -1e7, 1e7))
            return point._replace(log_slope=log_second)
        value = x * jnp.exp(jnp.minimum(log_second, 700))
        return Point(self.first._log_prob(value), log_second, *self.first._log_tails(value))

    def _mean(self) -> Array:
        return self.first._mean() * self.second._reciprocal_moments()[0]

    def _var(self) -> Array:
        (mean, var), own = self.second._reciprocal_moments(), self.first._var()
        return own * (var + mean**2) + var * self.first._mean() ** 2
