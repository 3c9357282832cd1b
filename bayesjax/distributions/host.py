"""Answers for a few concrete distributions from SciPy and NumPy, which need no compilation.

They are used only for ordinary shapes and probabilities, where they are as accurate as the compiled
methods. Anything else gets None, and is compiled.
"""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy import special

from ..tracing.inputs import Array
from .region import Region

_LEAST_SHAPE, _MOST_SHAPE, _LEAST_TAIL = 0.2, 1e5, 1e-12


def _tail(own: Array, other: Array, log: bool) -> Array:
    found = np.where(own < 0.5, np.log(own), np.log1p(-other)) if log else own
    return found if (np.minimum(own, other) > _LEAST_TAIL).all() else None


def _region(lower: Array, upper: Array, level: Array) -> Region:
    *ends, level = np.broadcast_arrays(lower, upper, level)
    return Region(np.stack(ends, -1)[..., None, :], level)


class Standard(abc.ABC):
    """A family without its location and scale, which `x = loc + scale * z` restores."""

    top = np.inf

    def __init__(self, *shapes: Array, loc: Array = 0.0, scale: Array = 1.0) -> None:
        self.shapes = [np.asarray(x) for x in shapes]
        self.loc, self.scale = np.asarray(loc), np.asarray(scale)

    @abc.abstractmethod
    def tail(self, z: Array, upper: bool) -> Array: ...

    @abc.abstractmethod
    def inverse(self, p: Array, upper: bool) -> Array: ...

    @abc.abstractmethod
    def log_density(self, z: Array) -> Array: ...

    def shortest(self, outside: Array) -> tuple[Array, Array] | None:
        return -(upper := self.inverse(outside / 2, True)), upper

    def _region(self, lower: Array, upper: Array, level: Array) -> Region:
        return _region(
            self.loc + self.scale * lower, self.loc + self.scale * upper, level / self.scale
        )

    @np.errstate(all="ignore")
    def answer(self, method: str, x: Array, upper: bool = False, log: bool = False) -> Any:
        if not all(((s >= _LEAST_SHAPE) & (s <= _MOST_SHAPE)).all() for s in self.shapes):
            return None
        if method == "_tail":
            own, other = (self.tail((x - self.loc) / self.scale, way) for way in (upper, not upper))
            return _tail(own, other, log)
        if not (
            np.minimum(x, 1 - x) > (_LEAST_TAIL if method == "_lower_quantile" else 1e-4)
        ).all():
            return None
        if method == "_lower_quantile":
            return self.loc + self.scale * self.inverse(x, False)
        if method == "_interval":
            return self._region(
                self.inverse((1 - x) / 2, False), self.inverse((1 - x) / 2, True), np.nan
            )
        if (ends := self.shortest(1 - x)) is None:
            return None
        return self._region(
            *ends, np.exp(self.log_density(np.where(ends[1] < self.top, ends[1], ends[0])))
        )


class Counts:
    """A family of counts as a table, from the ratios P(k + 1) / P(k) of some parameters."""

    def __init__(self, ratio: Callable[..., Array], *parameters: Array) -> None:
        self.ratio, self.parameters = ratio, [np.asarray(x)[..., None] for x in parameters]

    def _table(self, size: int) -> Array:
        """The probabilities of 0, 1, …, or None if too many counts have mass."""
        for length in (x for x in (64, 512, 4096) if x * size <= 2**20):
            ratios = np.fmax(self.ratio(np.arange(length - 1.0), *self.parameters), 0)
            steps = np.log(np.where(np.minimum.accumulate(ratios, -1) > 0, ratios, 0))
            logs = np.insert(np.cumsum(steps, -1), 0, 0, -1)
            masses = np.exp(logs - logs.max(-1, keepdims=True))
            if (masses[..., -1] < 1e-30).all():
                return masses / masses.sum(-1, keepdims=True)
        return None

    @np.errstate(all="ignore")
    def answer(self, method: str, x: Array, upper: bool = False, log: bool = False) -> Any:
        if (masses := self._table(np.broadcast(x[..., None], *self.parameters).size)) is None:
            return None
        counts, x = np.arange(masses.shape[-1], dtype=float), x[..., None]
        if method == "_tail":
            own, other = ((masses * ((counts > x) == way)).sum(-1) for way in (upper, not upper))
            return _tail(own, other, log)
        if not (np.minimum(x, 1 - x) > 1e-6).all():
            return None

        def quantile(p: Array) -> Array:
            return np.sum(np.cumsum(masses, -1) < p - 2e-13 * np.minimum(p, 0.1), -1).astype(float)

        if method == "_lower_quantile":
            return quantile(x)
        if method == "_interval":
            return _region(quantile((1 - x) / 2), quantile((1 + x) / 2), np.nan)
        ranked = -np.sort(-masses, -1)
        level = np.where(np.cumsum(ranked, -1) >= x - 1e-13, ranked, 0).max(-1, keepdims=True)
        inside = masses >= level * (1 - 1e-11)
        lower, count = inside.argmax(-1), inside.sum(-1)
        is_one_piece = lower + count == len(counts) - inside[..., ::-1].argmax(-1)
        is_flat = count == (masses > 0).sum(-1)
        return (
            _region(1.0 * lower, lower + count - 1.0, level[..., 0])
            if np.all(is_one_piece & ~is_flat)
            else None
        )


class StandardNormal(Standard):
    def tail(self, z: Array, upper: bool) -> Array:
        return special.ndtr(-z if upper else z)

    def inverse(self, p: Array, upper: bool) -> Array:
        return special.ndtri(p) * (-1 if upper else 1)

    def log_density(self, z: Array) -> Array:
        return -(z * z + np.log(2 * np.pi)) / 2


class StandardT(Standard):
    def tail(self, z: Array, upper: bool) -> Array:
        return special.stdtr(*self.shapes, -z if upper else z)

    def inverse(self, p: Array, upper: bool) -> Array:
        half, tail = self.shapes[0] / 2, 2 * np.minimum(p, 1 - p)
        square = special.betainccinv(0.5, half, tail) / special.betaincinv(half, 0.5, tail)
        return np.sign(0.5 - p if upper else p - 0.5) * np.sqrt(2 * half * square)

    def log_density(self, z: Array) -> Array:
        (df,) = self.shapes
        return np.log(special.poch(df / 2, 0.5) / np.sqrt(np.pi * df)) - (df + 1) / 2 * np.log1p(
            z * z / df
        )


class StandardGamma(Standard):
    def tail(self, z: Array, upper: bool) -> Array:
        return (special.gammaincc if upper else special.gammainc)(*self.shapes, z)

    def inverse(self, p: Array, upper: bool) -> Array:
        return (special.gammainccinv if upper else special.gammaincinv)(*self.shapes, p)

    def log_density(self, z: Array) -> Array:
        return (self.shapes[0] - 1) * np.log(z) - z - special.gammaln(self.shapes[0])

    def slope(self, z: Array) -> Array:
        return (self.shapes[0] - 1) / z - 1

    def trend(self) -> tuple[Array, Array]:
        """Where the density is highest at 0, and where at the top."""
        return self.shapes[0] <= 1, np.False_

    def shortest(self, outside: Array) -> tuple[Array, Array] | None:
        """Newton's method for the log odds of the two tails that have equal densities."""
        (falls, rises), odds = self.trend(), 0.0
        for _ in range(0 if np.any(falls & rises) else 12):
            share = np.where(falls, -np.inf, np.where(rises, np.inf, odds))
            below, above = outside * special.expit(share), outside * special.expit(-share)
            ends = self.inverse(below, False), self.inverse(above, True)
            logs = [self.log_density(z) for z in ends]
            rates = [self.slope(z) * np.exp(-x) for z, x in zip(ends, logs, strict=True)]
            step = (logs[0] - logs[1]) * outside / (below * above * (rates[0] - rates[1]))
            if (falls | rises | (abs(step) < 1e-9)).all():
                return ends
            odds = odds - np.clip(step, -20, 20)
        return None


class StandardBeta(StandardGamma):
    top = 1.0

    def tail(self, z: Array, upper: bool) -> Array:
        return (special.betaincc if upper else special.betainc)(*self.shapes, z)

    def inverse(self, p: Array, upper: bool) -> Array:
        return (special.betainccinv if upper else special.betaincinv)(*self.shapes, p)

    def log_density(self, z: Array) -> Array:
        a, b = self.shapes
        return (a - 1) * np.log(z) + (b - 1) * np.log1p(-z) - special.betaln(a, b)

    def slope(self, z: Array) -> Array:
        return (self.shapes[0] - 1) / z - (self.shapes[1] - 1) / (1 - z)

    def trend(self) -> tuple[Array, Array]:
        a, b = self.shapes
        return a <= 1, b <= 1
