"""A posterior held as chains of draws, and the checks that they have to pass."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...distributions.base import Distribution
from ...models.model import Params
from ...numerics.newton import Status
from ...tracing.inputs import Array, namespace
from ..posterior import Posterior
from ..search import Search
from ..survey import MAX_MODES

MAX_R_HAT, MIN_ESS, MIN_BFMI, MAX_PARETO_K = 1.01, 400, 0.3, 0.5


class ChainDiagnostics(eqx.Module):
    """The evidence for or against a run. The first four have one value for each row of the summary.

    Attributes:
        r_hat: Rank-normalised split R-hat.
        ess_bulk: The effective sample size for the centre.
        ess_tail: The same for the 5% and 95% quantiles.
        mcse: The Monte Carlo standard error of the mean.
        divergences: The number of draws whose trajectory diverged.
        bfmi: The energy fraction of missing information of the worst chain; NaN without one.
        pareto_k: The tail shape of the Laplace approximation's weights; NaN if not computed.
        near_normal: False if the posterior is too far from normal for HMC, or a funnel for NUTS.
        modes: The number of modes found that have real mass.
        modes_mixed: Whether the draws are spread over all of those.
        step_size: In whitened coordinates; for `gibbs`, of each block.
        search: How the search for the main mode ended.
    """

    r_hat: Array
    ess_bulk: Array
    ess_tail: Array
    mcse: Array
    divergences: Array
    bfmi: Array
    pareto_k: Array
    near_normal: Array
    modes: Array
    modes_mixed: Array
    step_size: Array
    search: Search

    @property
    def ess(self) -> Array:
        """The least bulk or tail effective sample size."""
        return namespace(self).minimum(self.ess_bulk, self.ess_tail).min(-1)

    def checks(self) -> dict[str, Array]:
        """Whether each check passed."""
        return {
            "propriety": ~namespace(self).asarray(self.search.is_improper),
            "modes": self.modes_mixed & (self.modes < MAX_MODES) & self.search.is_resolved,
            "normality": self.near_normal,
            "divergences": self.divergences == 0,
            "r_hat": (self.r_hat <= MAX_R_HAT).all(-1),
            "ess": self.ess >= MIN_ESS,
            "bfmi": ~(self.bfmi < MIN_BFMI),
        }


class SampledPosterior(Posterior):
    """Draws from Markov chains. `draws["beta"]` has the shape (chains, draws, ...)."""

    values: Array
    statistics: dict[str, Array]

    @property
    def draws(self) -> Params:
        return self.layout.split(self.values)

    def _chains(self) -> Array:
        return self.values

    def _marginal(self, name: str) -> Distribution:
        return self._from_draws(name)

    def _sample(self, key: Array, n: int) -> Array:
        pooled = jnp.asarray(self._pooled())
        return jax.random.choice(key, pooled, (n,), replace=n > len(pooled))

    @property
    def _extras(self) -> tuple[str, ...]:
        return "mcse", "ess_bulk", "ess_tail", "r_hat"

    def _statistics(self, levels: Array) -> tuple[Array, Array, Array, tuple[Array, ...]]:
        pooled, extras = self._pooled(), tuple(getattr(self.diagnostics, x) for x in self._extras)
        with np.errstate(all="ignore"):
            return pooled.mean(0), pooled.std(0), np.quantile(pooled, levels, axis=0), extras

    def _groups(self) -> dict[str, Any]:
        types = {"diverging": bool, "n_steps": int}
        columns: Any = {k: np.asarray(v, types.get(k, float)) for k, v in self.statistics.items()}
        return {"sample_stats": columns}

    def _describe(self) -> str:
        chains, draws, _ = self.values.shape
        modes = f", {self.diagnostics.modes} modes" if self.diagnostics.modes > 1 else ""
        name = self.method.upper() if self.method in ("hmc", "nuts") else self.method.title()
        return f"{name}, {chains} chains × {draws} draws{modes}"

    def _cause_of_divergences(self) -> str:
        """Advice from where they happened: the entry whose values there are the most unusual."""
        pooled, diverged = self._pooled(), np.ravel(self.statistics["diverging"]) > 0
        if not diverged.any():
            return ""
        ranks = (pooled < np.median(pooled[diverged], 0)).mean(0)
        entry = np.argmax(abs(ranks - 0.5))
        general = (
            "Declare any hard limit of the density in the supports, and look for a jump in it."
        )
        if abs(ranks[entry] - 0.5) < 0.3:
            return general
        is_low = ranks[entry] < 0.5
        where = f"They gather where {self.layout.labels()[entry]} is {'low' if is_low else 'high'}."
        has_effects = any(np.prod(shape) > 1 for shape in self.layout.shapes)
        if is_low and has_effects and (pooled[:, entry] > 0).all():
            return f"{where} If it is the scale of some effects, write them as mean + scale * z."
        return f"{where} {general}"

    def _problems(self) -> list[str]:
        found = self.diagnostics
        if found.search.is_conclusive:
            return found.search.problems()
        passed, ess = found.checks(), np.minimum(found.ess_bulk, found.ess_tail)
        if found.modes > 1 and not passed["r_hat"]:
            passed["modes"] = False
        messages = {
            "modes": f"The posterior has {found.modes} or more separate modes, and the chains did "
            "not weigh them. If labels can switch, fix their order with bj.ordered or bj.Ordered.",
            "normality": "The posterior is too far from normal for HMC to reach its tails (Pareto "
            f"k {found.pareto_k:.2f}). Leave the method at 'auto', or use 'nuts'."
            if self.method == "hmc"
            else "The posterior is a funnel, whose neck the chains cannot enter. Write "
            "hierarchical effects as mean + scale * z, or use bj.mixed_model.",
            "divergences": f"{found.divergences} trajectories diverged, so part of the posterior "
            f"may be missing. {self._cause_of_divergences()}",
            "r_hat": f"The chains disagree on {self.layout.describe(~(found.r_hat <= MAX_R_HAT))} "
            f"(R-hat up to {np.max(found.r_hat):.3f}).",
            "ess": f"The effective sample size is {np.min(ess):.0f}, under {MIN_ESS}, for "
            f"{self.layout.describe(~(ess >= MIN_ESS))}. Raise draws, or reparametrise.",
            "bfmi": f"The chains explore the energy slowly (BFMI {found.bfmi:.2f}), as in a funnel "
            "or very heavy tails. Reparametrise.",
        }
        improper = found.search.status in (Status.SINGULAR, Status.ESCAPING)
        hints = ["The posterior may be improper.", *found.search.problems()] if improper else []
        failed = [messages[name] for name, holds in passed.items() if not holds]
        if not failed and self.reason:
            return self._short_of_accuracy()
        return hints + (failed or ["Bridge sampling failed: the draws are too far from normal."])
