"""What a mixed model can do: fit, predict, simulate, and give intervals and a posterior."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np

from ...distributions.base import Distribution
from ...distributions.region import Region
from ...inference.bootstrap import Bootstrap, refit_to_draws, repeat
from ...inference.posterior import Posterior
from ...latent.marginalize import DEFAULT_NODES
from ...models.data import fingerprint
from ...tracing.inputs import (
    COUNT,
    FINITE,
    MASS,
    Array,
    ArrayLike,
    as_key,
    as_size,
    checked,
    is_traced,
    on_host,
    require,
)
from ..field import Observed
from ..glm import Family
from .bayes import DEFAULT_LKJ, default_draws, full_bayes
from .counts import Counts, estimate_counts
from .design import MixedDesign
from .estimation import estimate, likelihood
from .fit import Description, MixedFit
from .marginal import check_method, integrates_scales
from .prediction import from_draws, from_fit, has_precise_scales
from .profile import profile_intervals
from .recipe import Recipe
from .simulation import draw_response


class MixedModel(eqx.Module):
    """A mixed model and the response that it was made with. `bj.mixed_model` makes one.

    Methods that take `y` use it in place of that response. It has one value for each row used.
    """

    design: MixedDesign
    y: Array
    trials: Array
    family: Family = eqx.field(static=True)
    recipe: Recipe = eqx.field(static=True)

    def _response(self, y: ArrayLike) -> Array:
        if y is None:
            return self.y
        y = on_host(checked(y, "y", FINITE if self.family.name == "gaussian" else COUNT))
        if y.shape != (self.design.rows,):
            raise ValueError(
                f"y has shape {y.shape}, but the model uses {self.design.rows} rows. For many "
                "responses use jax.vmap(model.fit)."
            )
        limit = (
            np.inf if self.family.name != "binomial" else 1 if self.trials is None else self.trials
        )
        return (
            require(y <= limit, y, "y must not exceed its trials")
            if self.family.name == "binomial"
            else y
        )

    def _counts(self, y: Array, nodes: int | None) -> Counts | None:
        """The likelihood of counts, or None for a Gaussian model."""
        has_choice = self.family.name != "gaussian" and self.design.blocks == ((1,),)
        nodes = (DEFAULT_NODES if has_choice else 1) if nodes is None else as_size(nodes, "nodes")
        if nodes > (100 if has_choice else 1):
            raise ValueError(
                "nodes can be up to 100, and only for counts with one term such as (1 | g)."
            )
        if self.family.name == "gaussian":
            return None
        return Counts.of(self.design, Observed(y, self.trials, self.family), nodes)

    def _own(self, fit: Any) -> MixedFit:
        about = getattr(fit, "about", None)
        if about is None or (about.names, about.factors, about.rows) != (
            self.design.names,
            self.design.factors,
            self.design.rows,
        ):
            raise TypeError("fit must be a result of this model's fit().")
        if np.ndim(fit.ok):
            raise ValueError("This takes one fit, not a batch: call it under the same vmap.")
        if not is_traced(fit) and np.isnan(fit.criterion):
            raise ValueError(f"The fit has no estimates. {' '.join(fit.problems)}")
        return fit

    def fit(
        self,
        y: ArrayLike = None,
        *,
        method: Literal["reml", "ml"] | None = None,
        nodes: int | None = None,
    ) -> MixedFit:
        """Maximise the likelihood of the variances. It works under `jit`, `vmap` and `grad`.

        Args:
            method: By default REML, and for counts ML.
            nodes: For counts with one scalar term, the nodes of adaptive Gauss-Hermite quadrature:
                by default 15. One node is Laplace's approximation, as all other terms get.
        """
        design, counts = self.design, self._counts(y := self._response(y), nodes)
        reml = check_method(chosen := method or ("reml" if counts is None else "ml"))
        if counts is None:
            (found, mark), error = estimate(design, y, reml), np.float64(0)
        elif reml:
            raise ValueError(
                "REML is for a Gaussian response. Leave method out, or use posterior()."
            )
        else:
            (found, error), mark = (
                estimate_counts(counts, design.x_back, design.z_back),
                fingerprint(y),
            )
        names = design.rows, design.names, design.factors, counts.nodes if counts else 1
        about = Description(self.recipe.formula, chosen, self.family, *names, self.recipe.coding)
        found, error, mark = jax.tree.map(on_host, (found, error, mark))
        fit = MixedFit.of(found, error, mark, about)
        return dataclasses.replace(fit, response=None if y is self.y else y)._warn()

    def predict(
        self,
        fit: MixedFit | Posterior,
        frame: Any = None,
        *,
        kind: Literal["observation", "mean"] = "observation",
        scales: Literal["integrated", "fixed"] = "integrated",
    ) -> Distribution:
        """The distribution of a new observation at each row, or of its expected value.

        It carries the joint uncertainty of the fixed and the group effects. A label that the fit
        did not see is a new group.

        Args:
            fit: From `fit` or from `posterior`.
            frame: New rows; by default those of the fit.
            scales: Whether a fit's variances are integrated over, under the default priors of
                `posterior`, or count as known, which is too narrow unless the groups are many.
        """
        if kind not in ("observation", "mean"):
            raise ValueError(f"kind must be 'observation' or 'mean', but is {kind!r}.")
        rows = (
            self.design.own_rows(self.trials)
            if frame is None
            else self.recipe.read(frame, self.design.factors, kind == "mean")
        )
        if isinstance(fit, Posterior):
            joint = fit.layout, *fit._thinned(None)
        elif not integrates_scales(scales) or has_precise_scales(self._own(fit)):
            return from_fit(self.design, self.trials, rows, self._own(fit), kind == "mean")
        else:
            y = self.y if fit.response is None else fit.response
            joint = default_draws(self.design, y, self.y, self._counts(y, None), len(rows.x))
        return from_draws(self.design, self.family, rows, joint, kind == "mean")

    def simulate(
        self, key: Array, fit: MixedFit, *, draws: int | None = None, conditional: bool = False
    ) -> Array:
        """A response drawn at the estimates, or so many `draws` of it as rows.

        The group effects are drawn afresh, unless `conditional` keeps the fitted ones.
        """

        def draw(key: Array) -> Array:
            return draw_response(key, self.design, self.trials, fit, conditional)

        key, fit = as_key(key), self._own(fit)
        return (
            draw(key) if draws is None else repeat(key, draw, as_size(draws, "draws"), "simulate")
        )

    def bootstrap(
        self,
        key: Array,
        fit: MixedFit,
        statistic: Callable[..., Any] | None = None,
        *,
        replicates: int = 1000,
    ) -> Bootstrap:
        """The parametric bootstrap: simulate, refit and measure, all in one compiled function.

        Args:
            statistic: `fit -> numbers` or `(fit, y) -> numbers` in JAX, such as an array or a dict.
                By default it is `fit.params`.
        """
        about = self._own(fit).about
        return refit_to_draws(
            as_key(key),
            lambda key: self.simulate(key, fit),
            lambda y: self.fit(y, method=fit.method, nodes=about.nodes),  # type: ignore[arg-type]
            statistic or (lambda fit: OrderedDict(fit.params)),
            (fit, self.y),
            as_size(replicates, "replicates", 2),
        )

    def profile(
        self,
        y: ArrayLike = None,
        *,
        mass: float = 0.95,
        method: Literal["reml", "ml"] = "ml",
        nodes: int | None = None,
    ) -> dict[str, Region]:
        """Profile-likelihood intervals of the sds and correlations, by ML as in lme4's confint."""
        mass, fit = float(checked(mass, "mass", MASS)), self.fit(y, method=method, nodes=nodes)
        if is_traced(fit):
            raise TypeError("profile needs concrete data. Call it outside jit and vmap.")
        model = (
            self._counts(y := self._response(y), nodes)
            or likelihood(self.design, y, method == "reml")[0]
        )
        return profile_intervals(self.design, model, self._own(fit), mass)

    def posterior(
        self,
        key: Array,
        y: ArrayLike = None,
        *,
        prior: Mapping[str, Any] | None = None,
        lkj: ArrayLike = DEFAULT_LKJ,
        effects: bool = True,
        nodes: int | None = None,
        route: Callable[..., Posterior] | None = None,
    ) -> Posterior:
        """Full Bayes, with the group effects integrated out and then drawn, so with no funnel.

        Parameters are named as in `fit.params`, and effects (groups, terms) by their factor.
        A Gaussian model's fixed effects have a flat prior, and a count model's that of `bj.glm`.

        Args:
            prior: Distributions by name: for sds, "sigma", "phi", and a count model's coefficients.
            lkj: The concentration of the LKJ prior of the correlations; 1 is uniform.
            effects: Whether to keep the draws of the group effects.
            route: `(key, model) -> Posterior`, such as `bj.mcmc`; by default `bj.infer`.
        """
        counts = self._counts(y := self._response(y), nodes)
        options = prior, lkj, effects, route, tuple(filter(None, [self.recipe.coding]))
        return full_bayes(as_key(key), self.design, y, self.y, counts, *options)

    def __repr__(self) -> str:
        sizes = "".join(f", {len(x.levels)} of {x.name}" for x in self.design.factors)
        source = self.recipe.formula or "from arrays"
        return f"MixedModel({source}; {self.family.name}, {self.design.rows} rows{sizes})"
