"""A smooth distribution from a table of its log density: the marginal of a quadrature."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.special import safe_log
from ..tracing.inputs import Array, namespace
from .families.categorical import pick
from .supports import Interval
from .univariate import Point, Univariate

CELLS = 1024
# Beyond this depth below its peak, a table is taken as zero.
FLOOR = -700.0
_FAR = np.linspace(-3.5, 9.2, 256)  # nodes of a double-exponential rule for a half line
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(3)


def stretch(t: Array) -> Array:
    """Even steps near 0 and geometric ones far out, which make any tail decay exponentially."""
    return 2 * namespace(t).sinh(t / 2)


def log_stretch_slope(t: Array) -> Array:
    xp = namespace(t)
    return xp.log(xp.cosh(t / 2))


def interpolate(read: Callable[[Array], Array], count: int, at: Array, order: int) -> Array:
    """Lagrange's polynomial through the `order` entries of a table around fractional positions.

    Near a cliff, which no polynomial follows, it is linear.
    """
    xp = namespace(at, read(np.zeros((), int)))
    cell = xp.clip(xp.floor(xp.nan_to_num(at)), 0, count - 2).astype(int)
    first = xp.clip(cell - order // 2 + 1, 0, count - order)
    total = 0.0
    for i in range(order):
        factors = [(at - first - j) / (i - j) for j in range(order) if j != i]
        total = total + read(first + i) * xp.prod(xp.stack(factors), 0)
    linear = read(cell) + (at - cell) * (read(cell + 1) - read(cell))
    return xp.where(xp.abs(total - linear) < 1, total, linear)


class Gridded(Univariate):
    """The law of `support.constrain(centre + scale * stretch(t))`, for a tabulated t.

    The table covers all but about 1e-10 of the mass, and the density is zero beyond it.
    """

    centre: Array
    scale: Array
    start: Array
    step: Array
    table: Array  # the log density of t at CELLS + 1 points, up to a constant
    lower: Array
    upper: Array
    _pieces: ClassVar[int] = 3
    _block: ClassVar[int] = 0

    @property
    def support(self) -> Interval:
        return Interval(self.lower, self.upper, shape=self.batch_shape)

    def __repr__(self) -> str:
        return f"Gridded(batch shape {self.batch_shape})"

    def _free_at(self, position: Array) -> Array:
        return self.centre + self.scale * stretch(self.start + self.step * position)

    def _positions(self, count: int) -> Array:
        return np.arange(count, dtype=float).reshape(-1, *[1] * len(self.batch_shape))

    def _height(self, position: Array) -> Array:
        return interpolate(lambda i: pick(self.table, i), CELLS + 1, position, 4)

    def _mass(self, lower: Array, upper: Array) -> Array:
        """Between two positions in one cell."""
        nodes = (_NODES.reshape(-1, *[1] * jnp.ndim(lower + upper + self.step)) + 1) / 2
        heights = jnp.exp(self._height(lower + (upper - lower) * nodes))
        return (upper - lower) * jnp.tensordot(_WEIGHTS / 2, heights, 1)

    def _cells(self) -> Array:
        return self._mass(self._positions(CELLS), self._positions(CELLS) + 1)

    def _locator(self) -> Callable[[Array], Point]:
        cells = jnp.moveaxis(self._cells(), 0, -1)
        total = cells.sum(-1)
        below, above = (
            jnp.cumsum(cells, -1) - cells,
            jax.lax.cumsum(cells, cells.ndim - 1, True) - cells,
        )

        def locate(free: Array) -> Point:
            t = 2 * jnp.arcsinh((free - self.centre) / self.scale / 2)
            position = (t - self.start) / self.step
            inside = jnp.clip(position, 0, CELLS)
            cell = jnp.minimum(jnp.floor(jax.lax.stop_gradient(inside)), CELLS - 1)
            left, right = self._mass(*map(jnp.stack, [(cell, inside), (inside, cell + 1)]))
            tails = pick(below, cell) + left, pick(above, cell) + right
            log_slope = self.support.log_slope(free)
            log_width = jnp.log(total * self.step * self.scale) + log_stretch_slope(t) + log_slope
            height = jnp.where(position == inside, self._height(inside) - log_width, -jnp.inf)
            return Point(height, log_slope, *(safe_log(tail / total) for tail in tails))

        return locate

    def _at(self, x: Array) -> Point:
        return self._locator()(jnp.clip(self.support.unconstrain(x), -1e150, 1e150))

    def _log_density(self, x: Array) -> Array:
        return self._at(x).log_density

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        return self._at(x)[2:]

    def _guess(self, p: Array, q: Array) -> tuple[Array, Array]:
        cells = jnp.moveaxis(self._cells(), 0, -1)
        through = jnp.cumsum(cells, -1) / cells.sum(-1, keepdims=True)
        search = jnp.vectorize(jnp.searchsorted, signature="(n),()->()")
        return self._free_at(jnp.minimum(search(through, p), CELLS - 1) + 0.5), self.scale

    def _grid(self) -> Array:
        # Wiggles in a tail with no mass are not worth a piece of a region.
        return self._landmarks(np.concatenate([[1e-7, 1e-5, 1e-3], np.linspace(0.005, 0.49, 30)]))

    def _turns(self) -> Array:
        return self._find_turns()

    def _mode(self) -> Array:
        return self._find_mode()

    def _free_range(self) -> tuple[Array, Array]:
        return self._free_at(jnp.array(1e-6)), self._free_at(jnp.array(CELLS - 1e-6))

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        p = jax.random.uniform(key, shape)
        return self._quantile(p, 1 - p)

    def _outer_tail(self, centre: Array, power: int) -> tuple[Array, Array, Array]:
        """For a support with one bound: where to leave the table, the sum beyond, and if it is ∞.

        A moment of exp(u) can lie far beyond the mass of u. The log density goes on with its slope,
        and a curvature that is constant, as a log-normal's, or changes at an exponential rate.
        """
        sign, positions = 1 if self.upper is None else -1, self._positions(CELLS + 1)
        table = jax.lax.stop_gradient(jnp.moveaxis(self.table, -1, 0))
        # Near its end, the table feels the edges of the grid's other axes.
        inside = table > 0.45 * jnp.maximum(table[-1 if sign > 0 else 0], -30)
        cut = sign * jnp.where(inside, sign * positions, -np.inf).max(0)
        edge = self._free_at(cut)
        step = jax.lax.stop_gradient(abs(edge - self._free_at(jnp.argmax(table, 0)))) / 12
        t = 2 * jnp.arcsinh(
            (edge - sign * step * self._positions(4) - self.centre) / self.scale / 2
        )
        logs = self._height((t - self.start) / self.step) - log_stretch_slope(t)
        bend, inner_bend = logs[:2] - 2 * logs[1:3] + logs[2:]
        is_straight = (abs(bend) < 1e-2 * abs(logs[0] - logs[1])) | (bend * inner_bend <= 0)
        ratio = jnp.where(is_straight, jnp.minimum(abs(bend / inner_bend), 0.7), bend / inner_bend)
        ratio = jax.lax.stop_gradient(jnp.clip(jnp.nan_to_num(ratio), 1e-3, 1e3))
        rate = jnp.where(abs(jnp.log(ratio)) < 1e-3, -1e-9, jnp.log(ratio))

        def beyond(s: Array) -> Array:
            """The log integrand, s steps past the edge."""
            x = jnp.minimum(rate * s, 300)
            growth = jnp.where(abs(x) < 1e-4, s**2 / 2, (jnp.expm1(x) - x) / rate**2)
            growth = growth * (1 + rate * s - x)  # it keeps growing where x is capped
            back = jnp.where(abs(rate) < 1e-4, 0.5, (jnp.expm1(-rate) + rate) / rate**2)
            curvature = bend * jnp.exp(rate) * (rate / jnp.sinh(rate / 2) / 2) ** 2
            slope = logs[0] - logs[1] + curvature * back
            size = sign * edge + step * s
            gap = sign * (self.support.bounds[sign < 0] - centre)
            log_value = size + jnp.log1p(gap * jnp.exp(-size))
            return logs[0] + slope * s + curvature * growth + power * log_value

        s = np.exp(_FAR - np.exp(-_FAR)).reshape(-1, *[1] * len(self.batch_shape))
        widths = (_FAR[1] - _FAR[0]) * (1 + np.exp(-_FAR)).reshape(s.shape) * s
        terms = beyond(s) + jnp.log(widths * step / (self.step * self.scale))
        endless = ~(beyond(1e4) < beyond(0.5e4) - 50 * step)
        return cut, sign**power * jnp.exp(jnp.where(endless, 0.0, terms)).sum(0), endless

    def _moment(self, centre: Array, power: int) -> tuple[Array, Array]:
        """A moment about `centre`, and for each tail whether it diverges there."""
        nodes = self._positions(CELLS) + (_NODES.reshape(3, *[1] * self.table.ndim) + 1) / 2
        weights = jnp.exp(self._height(nodes)) * _WEIGHTS.reshape(3, *[1] * self.table.ndim) / 2
        values = self.support.constrain(self._free_at(nodes)) - centre
        terms = jnp.sum(weights * jnp.where(weights > 1e-200, values, 0.0) ** power, 0)
        ends, outer, inner = (terms[np.array([i, -1 - i])] for i in (0, 40, 80))
        is_heavy = (jnp.abs(outer) > 1e-7 * jnp.abs(terms).max(0)) & (weights[1, [40, -41]] < 1e-5)
        # A tail goes on as a geometric series, whose ratio is read a little inside the table.
        ratio = jax.lax.stop_gradient(jnp.abs(outer / inner)) ** (1 / 40)
        endless = is_heavy & ~(ratio**40 < 0.98)
        ratio = jnp.where(is_heavy & ~endless, ratio, 0.0)
        series = ends * ratio / (1 - ratio)
        total = terms.sum(0) + series.sum(0)
        if (self.lower is None) != (self.upper is None):
            # On a logarithm's scale, what lies beyond can be too much to leave to that series.
            side, (cut, tail, diverges) = int(self.upper is None), self._outer_tail(centre, power)
            is_large = jnp.abs(outer[side]) > 1e-3 * jnp.abs(terms).max(0)
            is_remote = endless[side] | (is_heavy[side] & is_large)
            is_past = (self._positions(CELLS) >= cut) == side
            remote = jnp.where(is_past, 0.0, terms).sum(0) + series[1 - side] + tail
            total = jnp.where(is_remote, remote, total)
            endless = endless.at[side].set(is_remote & diverges)
        return total / weights.sum((0, 1)), endless

    def _mean(self) -> Array:
        middle = jax.lax.stop_gradient(self.support.constrain(self.centre))
        shift, (down, up) = self._moment(middle, 1)
        return middle + shift + jnp.where(up, jnp.inf, 0.0) - jnp.where(down, jnp.inf, 0.0)

    def _var(self) -> Array:
        mean = self._mean()
        variance, endless = self._moment(jnp.where(jnp.isfinite(mean), mean, 0.0), 2)
        return jnp.where(
            jnp.isfinite(mean), jnp.where(endless.any(0), jnp.inf, variance), abs(mean)
        )
