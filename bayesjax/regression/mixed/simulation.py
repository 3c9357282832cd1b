"""Responses drawn from a fitted mixed model, and the parametric bootstrap."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...distributions.draws import unchecked_draws
from ...distributions.region import Region
from ...inference.result import Result
from ...inference.summary import Summary, labels_of, side_by_side
from ...models.binding import Layout
from ...models.model import takes_two
from ...models.proposals import keys_from, random_words
from ...numerics.linalg.blocks import matmul
from ...tracing.inputs import Array, is_traced, namespace, refuse_too_many
from ...tracing.loops import transforming
from ...tracing.program import trace
from ...tracing.rows import map_rows
from .design import MixedDesign
from .elimination import Roots
from .fit import MixedFit


def draw_noise(
    key: Array, design: MixedDesign, roots: Roots, phi: Array
) -> tuple[list[Array], Array]:
    """Group effects from their prior, and residuals of unit variance."""
    shapes = [*design.z.pattern.sizes, (design.rows,)]
    layout = Layout(tuple(map(str, range(len(shapes)))), tuple(shapes))
    *parts, noise = layout.split(jax.random.normal(key, (layout.size,))).values()
    effects = [matmul(root, part) for root, part in zip(roots, parts, strict=True)]
    return effects, noise if design.serial is None else design.serial.colour(
        design.serial.from_unit(phi), noise
    )


def fitted_effects(design: MixedDesign, fit: MixedFit) -> list[Array]:
    """The fit's group effects, as the design's own coefficients."""
    parts = zip(design.z_forth, fit.groups, design.z.pattern.sizes, strict=True)
    return [
        jnp.pad(forth @ x.mean.T, [(0, 0), (0, count - len(x.mean))])
        for forth, x, (_, count) in parts
    ]


def predictor(design: MixedDesign, coef: Array, effects: Roots) -> Array:
    """Xβ + Zb on the scale of the rows."""
    return jnp.linalg.solve(design.x_back, coef) @ design.x + design.z.expand(effects)


@jax.jit(static_argnums=4)
def draw_response(
    key: Array, design: MixedDesign, trials: Array, fit: MixedFit, conditional: bool
) -> Array:
    effects, noise = draw_noise(key, design, design.relative(fit.roots, None), fit.phi)
    eta = predictor(design, fit.coef, fitted_effects(design, fit) if conditional else effects)
    if fit.residual_sd is not None:
        return design.unweigh(eta + fit.residual_sd * noise)
    return fit.about.family.law(design.unweigh(eta), trials).sample(jax.random.fold_in(key, 1))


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
        return [
            f"{self.failed.sum()} of {len(self.failed)} refits failed. Simplify the group terms."
        ]

    def __repr__(self) -> str:
        is_single = not is_traced(self) and not np.ndim(self.ok) and not self.failed.all()
        return repr(self.summary()) if is_single else f"Bootstrap({self._status()})"


def bootstrap(
    key: Array,
    draw: Callable[[Array], Array],
    refit: Callable[[Array], MixedFit],
    statistic: Callable[..., Any],
    original: tuple[MixedFit, Array],
    replicates: int,
) -> Bootstrap:
    def measure(fit: MixedFit, y: Array) -> Any:
        found = statistic(fit, y) if takes_two(statistic) else statistic(fit)
        return jax.tree.map(lambda x: namespace(fit).where(fit.ok, x, np.nan), found)

    def replicate(key: Array) -> tuple[Any, Array]:
        fit = refit(y := draw(key))
        return measure(fit, y), ~fit.ok

    values, failed = repeat(key, replicate, replicates, "bootstrap")
    return Bootstrap(failed.mean() <= 0.01, values, measure(*original), failed)._warn()
