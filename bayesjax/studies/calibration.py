"""Simulation-based calibration (Talts et al. 2018), with the bands of Säilynoja et al. (2022)."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy import stats

from ..inference.infer import infer
from ..inference.posterior import Posterior
from ..inference.prediction import simulate
from ..inference.summary import Table
from ..models.binding import Binding, Layout, flatten
from ..models.densities import log_likelihoods
from ..models.model import Model, Params
from ..tracing.inputs import MASS, Array, as_float, as_key, as_size, checked
from .experiments import Modelled, escalating_study
from .results import Tabled

_MOST_FAILURES = 0.1


def simultaneous_band(count: int, bins: int, level: float) -> np.ndarray:
    """Bounds on how many of `count` uniform ranks fall in the first 1, 2, … bins.

    They are binomial intervals, the narrowest that all hold together with probability 1 - level.
    """
    shares, numbers = np.arange(1, bins + 1) / bins, np.arange(count + 1)
    step = stats.poisson.pmf(numbers, count / bins)
    step = step[: np.flatnonzero(step > 1e-18)[-1] + 1]

    def band(log_tail: float) -> np.ndarray:
        return np.stack(stats.binom.interval(1 - np.exp(log_tail), count, shares)).astype(int)

    def chance(bounds: np.ndarray) -> float:
        # The bins' counts are independent Poisson ones, given their total.
        masses, first = np.ones(1), 0
        for lower, upper in bounds.T:
            masses = np.pad(np.convolve(masses, step), (0, upper - first))
            masses, first = masses[lower - first : upper - first + 1], lower
        return masses[-1] / stats.poisson.pmf(count, count)

    safe, bold = np.log(level / bins), np.log(level)
    for _ in range(10):
        middle = (safe + bold) / 2
        safe, bold = (middle, bold) if chance(band(middle)) >= 1 - level else (safe, middle)
    return band(safe)


class Calibration(Tabled):
    """The ranks of true values among posterior draws, which are uniform if the route is right.

    Attributes:
        ranks: (replicates, quantities), from 0 to the number of draws, without failed fits.
        ecdf: For each quantity, the share of its ranks that are at most 0, 1, 2, ….
        band: The lower and upper bounds on that, which hold at once for all ranks and quantities.
        passed: For each quantity, whether it stays within them.
        failures: How many fits were not `ok`. Leaving those out keeps the ranks uniform, but above
            a tenth the calibration is not `ok`.
    """

    ranks: Array
    ecdf: Array
    band: Array
    passed: Array
    failures: Array
    labels: tuple[str, ...] = eqx.field(static=True)

    def summary(self) -> Table:
        shares = (self.ranks + 0.5) / self.ecdf.shape[1]
        with np.errstate(invalid="ignore"):
            columns = {
                "mean rank": shares.sum(0) / len(shares),
                "in central 90%": (abs(shares - 0.5) < 0.45).sum(0) / len(shares),
                "uniform": np.where(self.passed, "yes", "NO"),
            }
        title = f"Calibration, {len(self.ranks)} fits and {self.failures} failed: {self._status()}"
        return Table(title, list(self.labels), columns, self.problems, digits=3)

    def _problems(self) -> list[str]:
        if self.failures > _MOST_FAILURES * (self.failures + len(self.ranks)):
            return [
                f"{self.failures} fits failed their own checks. Try one of them in a plain call."
            ]
        names = Layout(self.labels, ((),) * len(self.labels)).describe(~self.passed)
        return [
            f"The ranks of {names} are not uniform: the posterior is wrong for this simulation."
        ]


def _draws(key: Array, found: Any, names: list[str], count: int) -> Params:
    if isinstance(found, Posterior):
        return found.sample(key, count)
    found = getattr(found, "posterior", found)
    if not isinstance(found, Mapping):
        found = {names[0]: found}
    if set(names) - set(found):
        raise TypeError(f"route must return a posterior, or distributions or draws for {names}.")
    draws = {}
    for i, name in enumerate(names):
        if hasattr(x := found[name], "log_prob"):
            draws[name] = x.sample(jax.random.fold_in(key, i), count)
        elif len(x := as_float(x, f"The draws of {name!r}")) < count:
            raise ValueError(f"route gave {len(x)} draws of {name!r}, and draws= needs {count}.")
        else:
            draws[name] = x[np.arange(count) * len(x) // count]
    return draws


def calibration(
    key: Array,
    model: Any,
    data: Any = None,
    *,
    route: Callable[..., Any] = infer,
    quantities: Mapping[str, Callable[[Params], Array]] | None = None,
    replicates: int = 500,
    draws: int = 99,
    level: float = 0.01,
    progress: bool = True,
) -> Calibration:
    """Test a route: draw parameters from the prior, data from them, and rank them in the posterior.

    For a `Model` the log likelihood is ranked too, which catches a route that ignores the data.

    Args:
        model: A `Model` with a proper prior, or a function from a key to `(params, data)`.
        data: A `Model`'s inputs, or a function from a key to them. A "y" gives only its shape.
        route: `bj.infer` or another route, or `(key, model, data) -> result`; if the model is a
            function, `(key, data) -> result`. That is a `Posterior`, an exact update, or a dict of
            distributions or of draws.
        quantities: Further functions of the parameters to rank, by name.
        draws: How many posterior draws each rank is among. They must be nearly independent.
        level: The chance that a right route fails.
    """
    key, draws = as_key(key), as_size(draws, "draws", 3)
    level, size = float(checked(level, "level", MASS)), 0
    labels: list[str] = []
    if isinstance(model, Model):
        case = Modelled(model, data, None)
        size = len(case.kept)
    elif not callable(model) or route is infer:
        raise TypeError(
            "model must be a bj.Model, or a function of a key with a route= of its own."
        )

    def analysis(route: Any, key: Array) -> dict[str, Array]:
        keys, measures = jax.random.split(key, 5), dict(quantities or {})
        if size:
            inputs = case.bind(keys[0]).data.value
            params, y = jax.tree.map(
                lambda x: x[0], tuple(simulate(keys[1], model, inputs, draws=1))
            )
            truth, given = {name: params[name] for name in case.layout.names}, inputs | {"y": y}
            found, fit = (
                route(keys[2], model, given),
                log_likelihoods(Binding(model, given)).prepare(),
            )
            measures["log likelihood"] = lambda p: fit(flatten(p[x] for x in truth)).sum()
        else:
            truth, given = model(keys[0])
            found = route(keys[2], given)
        sample = _draws(keys[3], found, list(truth), draws)

        def measure(params: Params) -> dict[str, Array]:
            named = {x: params[x] for x in truth}
            return OrderedDict(
                named | {name: function(named) for name, function in measures.items()}
            )

        own, others = measure(truth), jax.vmap(measure)({x: sample[x] for x in truth})
        labels[:] = Layout(tuple(own), tuple(map(jnp.shape, own.values()))).labels()
        gaps = jax.vmap(flatten)(list(others.values())) - flatten(own.values())[None]
        ties = jnp.floor(jax.random.uniform(keys[4], gaps.shape[1:]) * ((gaps == 0).sum(0) + 1))
        ranks = jnp.where(jnp.isnan(gaps).any(0), np.nan, (gaps < 0).sum(0) + ties)
        return {"ranks": ranks, "ok": getattr(found, "ok", True)}

    done = escalating_study(key, analysis, route, size, replicates, progress=progress)
    ranks = done.values["ranks"][~done.failed].astype(int)
    counts = np.stack([np.bincount(x, minlength=draws + 1).cumsum() for x in ranks.T])
    band = simultaneous_band(total := max(len(ranks), 1), draws + 1, level / len(labels))
    passed = ((counts >= band[0]) & (counts <= band[1])).all(1)
    ok = passed.all() & (done.failures <= _MOST_FAILURES * replicates)
    return Calibration(
        ok, ranks, counts / total, band / total, passed, done.failures, tuple(labels)
    )._warn()
