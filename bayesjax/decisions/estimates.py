"""Bayes estimates: the actions of least posterior expected loss, and the Bayes risk."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .. import conjugate
from ..distributions.base import Distribution
from ..distributions.pairs import for_each_pair
from ..numerics.estimate import show
from ..numerics.roots import find_root
from ..tracing.inputs import POSITIVE, Array, ArrayLike, checked
from ..tracing.program import Program, trace
from .expectation import as_atoms, expect, scalar


class LinearLoss(eqx.Module):
    """A loss of `under` for each unit that an estimate is too low, and `over` if too high."""

    under: Array
    over: Array

    def __init__(self, under: ArrayLike, over: ArrayLike) -> None:
        self.under, self.over = checked(under, "under", POSITIVE), checked(over, "over", POSITIVE)


class Decision(eqx.Module):
    """The best `estimate` and its posterior `expected_loss`, which may be `inf`."""

    estimate: Array
    expected_loss: Array

    def __float__(self) -> float:
        return float(self.estimate)

    def __iter__(self) -> Any:
        return iter((self.estimate, self.expected_loss))

    def __repr__(self) -> str:
        return show(self, estimate=self.estimate, expected_loss=self.expected_loss)


@jax.jit
def _linear(law: Any, atoms: Any, loss: LinearLoss) -> Decision:
    total = loss.under + loss.over
    estimate = law._quantile(loss.under / total, loss.over / total)

    def shortfall(law: Any, estimate: Array) -> Array:
        return expect(law, lambda at, x: jnp.maximum(at - x, 0.0), estimate, estimate)

    # The excess above the estimate follows from the shortfall and the mean, however heavy the tail.
    # At its minimum the loss has no slope in the action, and quadrature would blur that of a kink.
    below = for_each_pair(shortfall, atoms, x=(fixed := jax.lax.stop_gradient(estimate)))
    expected = total * below + loss.under * (law._mean() - fixed)
    return Decision(estimate, jnp.where(jnp.isfinite(law._mean()), expected, jnp.inf + estimate))


@jax.jit
def _minimise(law: Any, loss: Program) -> Decision:
    """Scan the quantiles and beyond for the best action, then solve for a level expected loss."""

    def losses(args: tuple[Program, Array], x: Array) -> Array:
        return jax.vmap(args[0].prepare())(jnp.stack([x, jnp.broadcast_to(args[1], x.shape)], -1))

    def one(law: Any) -> Decision:
        def risks(actions: Array) -> Array:
            return jax.lax.map(lambda at: expect(law, losses, (loss, at), at), actions)

        tails = np.concatenate([[1e-9, 1e-6, 1e-4], np.linspace(0.002, 0.998, 51)])
        tails = np.append(tails, 1 - tails[2::-1])
        grid = jax.lax.stop_gradient(law)._quantile(jnp.asarray(tails), jnp.asarray(tails[::-1]))
        scale = jnp.where(grid[38] > grid[18], grid[38] - grid[18], 1.0)
        scanned = jax.lax.stop_gradient(risks(grid))
        best = jnp.argmin(jnp.where(jnp.isnan(scanned), jnp.inf, scanned))
        lower = jnp.max(jnp.where(grid < grid[best], grid, -jnp.inf))
        upper = jnp.min(jnp.where(grid > grid[best], grid, jnp.inf))
        step = 0.004 * scale

        def slope(action: Array) -> tuple[Array, Array]:
            # Differences, because autodiff sees no slope in a loss that jumps.
            a, b, c, d = risks(action + step * np.array([-2.0, -1, 1, 2]))
            return (8 * (c - b) - (d - a)) / (12 * step), (a + d - b - c) / (3 * step**2)

        solved = find_root(slope, grid[best], lower, upper, scale=scale, tolerance=1e-6)
        expected = risks(jax.lax.stop_gradient(solved)[None])[0]
        # Over atoms the expected loss has corners, and the best of them may be one of the grid.
        corner = scanned[best] < expected - 1e-9 * jnp.abs(expected)
        estimate = jnp.where(corner, grid[best], solved)
        expected = jnp.where(corner | jnp.isinf(scanned[best]), scanned[best], expected)
        return Decision(jnp.where(jnp.isfinite(expected), estimate, jnp.nan), expected)

    return for_each_pair(one, law)


def bayes_estimate(
    distribution: Distribution, loss: str | LinearLoss | Callable[[Array, Array], Array] = "squared"
) -> Decision:
    """The action that minimises the expected loss under a posterior.

    Args:
        loss: "squared" gives the mean, "absolute" the median, and "zero_one" the mode (for a
            continuous parameter, the limit as the window closes). `LinearLoss` gives a quantile.
            A function `(value, action) -> loss` of two scalars is minimised numerically; if no
            action has a finite expected loss, the estimate is NaN.

    >>> bj.bayes_estimate(bj.Beta(30, 11), "squared")
    Decision(estimate=0.731707, expected_loss=0.00467409)
    """
    law = scalar(distribution, "distribution")
    if callable(loss):
        program = trace(
            lambda pair: jnp.asarray(loss(pair[0], pair[1]), float).reshape(()), 2, written=loss
        )
        return _minimise(as_atoms(law), program)
    if isinstance(loss, LinearLoss) or loss == "absolute":
        return _linear(
            law, as_atoms(law), loss if isinstance(loss, LinearLoss) else LinearLoss(1, 1)
        )
    if loss == "squared":
        variance, undefined = law.var(), law._is_undefined()
        return Decision(law.mean(), jnp.where(jnp.isnan(variance) & ~undefined, jnp.inf, variance))
    if loss == "zero_one":
        mode = law.mode()
        return Decision(
            mode, 1 - (jnp.exp(law._call("_log_prob", mode)) if law.is_discrete else 0 * mode)
        )
    raise ValueError(
        "loss must be 'squared', 'absolute', 'zero_one', a LinearLoss or a function of "
        f"(value, action), but is {loss!r}."
    )


def bayes_risk(
    family: Callable[..., Any], prior: Distribution, loss: Any = "squared", **design: ArrayLike
) -> Array:
    """The posterior expected loss of the Bayes estimate, averaged over the prior predictive.

    Args:
        family: `binomial`, `poisson` or `normal` from `bj.conjugate`.
        prior: One prior, not a batch.
        design: The planned experiment: `trials`, `exposure`, or `n` and `sd`.

    >>> print(f"{bj.bayes_risk(bj.conjugate.binomial, bj.Beta(7, 4), trials=30):.10f}")
    0.0051736881
    """
    plans: dict[Any, tuple[str, str]] = {
        conjugate.binomial: ("successes", "trials"),
        conjugate.poisson: ("total", "exposure"),
        conjugate.normal: ("mean", "n"),
    }
    if family not in plans:
        raise TypeError("family must be conjugate.binomial, conjugate.poisson or conjugate.normal.")
    outcome, size = plans[family]
    predictive = family(prior, **{**design, outcome: 0, size: 0}).predictive(**design)
    if predictive.batch_shape:
        raise ValueError("bayes_risk takes one prior and one design. Use jax.vmap for several.")
    if predictive.is_discrete:
        atoms = as_atoms(predictive)
        outcomes, weights = atoms.values, atoms.weights
    else:  # the trapezoid rule in normal scores
        z = np.linspace(-7.5, 7.5, 301)
        p, q = jax.scipy.special.ndtr(z), jax.scipy.special.ndtr(-z)
        outcomes, weights = predictive._call("_quantile", p, q), jax.nn.softmax(-(z**2) / 2)
    posteriors = family(prior, **design, **{outcome: outcomes}).posterior
    expected = bayes_estimate(posteriors, loss).expected_loss
    return jnp.sum(jnp.where(weights == 0, 0.0, weights * expected))
