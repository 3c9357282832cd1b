"""The parametric bootstrap: simulate from a fit, refit, and measure."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ..distributions.draws import unchecked_draws
from ..distributions.region import Region
from ..models.binding import Binding
from ..models.model import require_likelihood, takes_two
from ..models.proposals import keys_from, random_words
from ..tracing.inputs import Array, as_key, as_size, is_traced, namespace, refuse_too_many
from ..tracing.loops import transforming
from ..tracing.program import trace
from ..tracing.rows import map_rows
from .fit import Fit
from .modes import estimate
from .prediction import law_of_observations, with_new_latent_values
from .profile import refit_problem
from .result import Result
from .summary import Summary, labels_of, side_by_side


def repeat(key: Array, function: Callable[[Array], Any], count: int, name: str) -> Any:
    """A function of a key, `count` times, from one compilation that equal functions share."""
    program = trace(lambda words: function(keys_from(words, 1)[0]), 2, transforming())
    refuse_too_many(count, sum(x.size for x in jax.tree.leaves(program.code.shapes)), name)
    return map_rows(program, random_words(key, count))


class Bootstrap(Result):
    """A statistic over refits to simulated responses.

    Attributes:
        values: The statistic, with the replicates first. It is NaN where a refit failed.
        estimate: The statistic of the original fit.
        failed: For each replicate, whether its refit was not `ok`. The bootstrap is `ok` if at most
            1% were, and its summaries leave out NaN.
    """

    values: Any
    estimate: Any
    failed: Array

    def _over_draws(self, method: Callable[[Any], Any]) -> Any:
        def one(values: Array) -> Any:
            xp, known = namespace(values), values == values
            weights = xp.moveaxis(known / known.sum(0, keepdims=True), 0, -1)
            kept = xp.where(known, values, xp.nanmean(values, 0, keepdims=True))
            return method(unchecked_draws(kept, weights))

        found = jax.tree.map(one, self.values)
        return dict(found) if isinstance(found, dict) else found

    def interval(self, mass: float = 0.95) -> Region:
        """Percentile intervals, in the structure of the statistic."""
        return self._over_draws(lambda draws: draws.interval(mass))

    def sd(self) -> Any:
        return self._over_draws(lambda draws: draws.sd())

    def summary(self) -> Summary:
        table, labels = side_by_side(self.values, len(self.failed)), labels_of(self.values, 1)
        columns = {
            "estimate": np.concatenate([np.ravel(x) for x in jax.tree.leaves(self.estimate)])
        }
        columns |= {"mean": np.nanmean(table, 0), "sd": np.nanstd(table, 0, ddof=1)}
        columns |= {f"{q}%": np.nanpercentile(table, q, 0) for q in (2.5, 97.5)}
        title = (
            f"Bootstrap, {len(self.failed)} refits, {self.failed.sum()} failed: {self._status()}"
        )
        return Summary(title, labels, columns, self.problems)

    def _problems(self) -> list[str]:
        return [f"{self.failed.sum()} of {len(self.failed)} refits failed. Simplify the model."]

    def __repr__(self) -> str:
        is_single = not is_traced(self) and not np.ndim(self.ok) and not self.failed.all()
        return repr(self.summary()) if is_single else f"Bootstrap({self._status()})"


def refit_to_draws(
    key: Array,
    draw: Callable[[Array], Array],
    refit: Callable[[Array], Any],
    statistic: Callable[..., Any],
    original: tuple[Any, Array],
    replicates: int,
) -> Bootstrap:
    def measure(fit: Any, y: Array) -> Any:
        found = statistic(fit, y) if takes_two(statistic) else statistic(fit)
        return jax.tree.map(lambda x: namespace(fit).where(fit.ok, x, np.nan), found)

    def replicate(key: Array) -> tuple[Any, Array]:
        fit = refit(y := draw(key))
        return measure(fit, y), ~fit.ok

    values, failed = repeat(key, replicate, replicates, "bootstrap")
    return Bootstrap(failed.mean() <= 0.01, values, measure(*original), failed)._warn()


def bootstrap(
    key: Array,
    model: Any,
    fit: Fit,
    data: Any,
    statistic: Callable[..., Any] | None = None,
    *,
    replicates: int = 1000,
) -> Bootstrap:
    """Refit to data sets that are simulated at the estimates, all in one compiled function.

    Latent values are drawn afresh for each.

    Args:
        statistic: `fit -> numbers` or `(fit, y) -> numbers` in JAX, such as an array or a dict.
            By default it is `fit.params`.
    """
    key, replicates = as_key(key), as_size(replicates, "replicates", 2)
    problem, start = refit_problem(model, fit, data, "bootstrap")
    init = problem.layout.split(problem.target.constrain(start[None])[0])
    binding = Binding(require_likelihood(getattr(model, "base", model), "bootstrap"), data)
    if (weights := binding.model.weights) is not None and not np.isin(weights, [0, 1]).all():
        raise ValueError("bootstrap draws each row once, so it takes no weights. Repeat the rows.")
    inputs = binding.data.value

    def draw(key: Array) -> Array:
        latent_key, key = jax.random.split(key)
        values = with_new_latent_values(latent_key, binding, fit)
        return law_of_observations(binding, values).sample(key)

    def refit(y: Array) -> Fit:
        simulated = {**inputs, "y": y} if isinstance(inputs, Mapping) else y
        return estimate(model, simulated, init, fit.method, fit.nodes)

    statistic = statistic or (lambda fit: OrderedDict(fit.params))
    return refit_to_draws(key, draw, refit, statistic, (fit, binding.data.observations), replicates)
