"""Full Bayes for a mixed model: a route for the variances, and the effects given those."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...distributions.families.positive import Exponential, HalfStudentT
from ...distributions.families.unit import Beta, Uniform
from ...inference.infer import infer
from ...inference.posterior import Posterior
from ...inference.result import MAX_INTEGRATION_ERROR, InferenceWarning
from ...models.binding import Layout, flatten
from ...models.data import fingerprint
from ...models.model import Params
from ...models.proposals import keys_from, random_words
from ...numerics.linalg.blocks import matmul
from ...tracing.inputs import POSITIVE, Array, checked, namespace, refuse_too_many, require
from ...tracing.rows import map_rows
from ..glm import COEFFICIENTS, default_prior
from .counts import Counts, estimate_counts
from .design import MixedDesign
from .estimation import likelihood
from .extended import ExtendedPosterior
from .factors import free_name
from .gaussian import regress
from .marginal import WithPriors, require_within
from .simulation import draw_noise
from .variances import correlation_root

MAX_EFFECTS, DEFAULT_LKJ = 30_000, 2.0


def default_priors(
    design: MixedDesign, unit: Array, is_gaussian: bool, lkj: Array
) -> dict[str, Any]:
    """Weak priors that are blind to units. `unit` is the spread of a row's linear predictor."""
    prior: dict[str, Any] = {}
    for factor, back in zip(design.factors, design.z_back, strict=True):
        scales = unit * ((back**2).sum(1) * design.rows / len(factor.levels)) ** 0.5
        prior |= {name: HalfStudentT(3, x) for name, x in zip(factor.sd_names, scales, strict=True)}
        ends = np.repeat(np.cumsum(factor.blocks), factor.blocks)
        # LKJ's law is that of independent Betas for the partial correlations, mapped to (0, 1).
        for (i, j), name in factor.cor_names.items():
            prior[f"partial {name}"] = Beta(*[lkj + (ends[i] - 2 - j) / 2] * 2)
    if is_gaussian:
        prior[free_name("sigma", design.names)] = Exponential(1 / unit)
    if design.serial is not None:
        prior[free_name("phi", design.names)] = Uniform(-1.0 * design.serial.signed, 1)
    return prior


def with_user_priors(prior: dict[str, Any], given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"prior must be a dict with any of the keys {list(prior)}.")
    for name, law in (given or {}).items():
        Layout(tuple(x for x in prior if not x.startswith("partial ")), ()).require(name)
        require_within(name, law, prior[name].support)
    return prior | dict(given or {})


def unpack(design: MixedDesign, params: Params) -> tuple[list[Array], Array, Array]:
    """The root of each factor's covariance, φ and σ, from the parameters of `default_priors`."""
    roots = []
    for factor in design.factors:
        shares = [params[f"partial {name}"] for name in factor.cor_names.values()]
        sines, cosines = [2 * x - 1 for x in shares], [2 * jnp.sqrt(x * (1 - x)) for x in shares]
        sds = jnp.stack([params[name] for name in factor.sd_names])
        roots.append(sds[:, None] * correlation_root(factor.blocks, sines, cosines))
    phi, sigma = (params.get(free_name(x, design.names)) for x in ["phi", "sigma"])
    return roots, phi, sigma


def joint_layout(design: MixedDesign, inner: tuple[str, ...], effects: bool) -> Layout:
    names = [*design.names, *(x.removeprefix("partial ") for x in inner if x not in design.names)]
    shapes = {
        free_name(x.name, design.names): (len(x.levels), len(x.terms))
        for x in design.factors
        if effects
    }
    return Layout((*names, *shapes), ((),) * len(names) + tuple(shapes.values()))


class _Joint(eqx.Module):
    """A joint draw, from two random words and a draw of the parameters that were not integrated."""

    design: MixedDesign
    y: Array
    counts: Any  # the likelihood of counts, or None
    inner: Layout = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)

    @property
    def width(self) -> int:
        return max(4 * self.design.rows, self.design.z.pattern.crossed**2)

    def _gaussian(
        self, key: Array, roots: list[Array], phi: Array, sigma: Array
    ) -> tuple[Array, list[Array]]:
        """A draw from the prior, moved by the estimate from what it leaves of y, is exact."""
        design = self.design
        drawn, noise = draw_noise(key, design, design.relative(roots, None), phi)
        rest = design.unweigh(design.weigh(self.y) - design.z.expand(drawn) - sigma * noise)
        model, shift, _ = likelihood(design, rest, True)
        roots, phi = design.relative(roots, sigma), design.serial and design.serial.from_unit(phi)
        beta = regress(model.reduce(roots, phi)[0])[0]
        means = model.system(phi)[0].joined().combine(jnp.append(-beta, 1.0)).means(roots)
        return design.x_back @ (beta + shift), [a + b for a, b in zip(drawn, means, strict=True)]

    def _draw(self, row: Array) -> Array:
        design, key, params = self.design, keys_from(row[:2], 1)[0], self.inner.split(row[2:])
        roots, phi, sigma = unpack(design, params)
        if self.counts is None:
            coef, effects = self._gaussian(key, roots, phi, sigma)
        else:
            coef = flatten(params[name] for name in design.names)
            effects = self.counts.draw(key, design, design.relative(roots, None), coef)
        found = params | dict(zip(design.names, coef, strict=True))
        for factor, root, back, b in zip(
            design.factors, roots, design.z_back, effects, strict=True
        ):
            unit = root / jnp.linalg.norm(root, axis=1, keepdims=True)
            found |= {name: unit[i] @ unit[j] for (i, j), name in factor.cor_names.items()}
            found[free_name(factor.name, design.names)] = matmul(back, b)[:, : len(factor.levels)].T
        return flatten(found[name] for name in self.layout.names)

    def prepare(self) -> Any:
        return self._draw


def _joint_draws(key: Array, joint: _Joint, values: Array) -> Array:
    rows = random_words(key, len(values)), values
    refuse_too_many(len(values), joint.layout.size, "posterior")
    return map_rows(joint, namespace(rows).concatenate(rows, 1))


@jax.jit
def _gaussian_log_likelihood(
    model: Any, forths: Any, serial: Any, roots: list[Array], phi: Array, sigma: Array
) -> Array:
    relative = [matmul(forth, root) / sigma for forth, root in zip(forths, roots, strict=True)]
    return model.log_likelihood(relative, serial and serial.from_unit(phi), sigma)


def _gaussian_model(design: MixedDesign, y: Array, given: Any, lkj: Array) -> WithPriors:
    xp, reduced = namespace(design, y), likelihood(design, y, True)[0]
    scale, rows = np.ones(design.rows) if design.scale is None else design.scale, design.weigh(y)
    unit = xp.sqrt(xp.mean((rows - scale * (scale @ rows) / (scale @ scale)) ** 2))
    unit = require(unit > 0, unit, "The spread of the response must be positive")
    return WithPriors(
        lambda params: _gaussian_log_likelihood(
            reduced, design.z_forth, design.serial, *unpack(design, params)
        ),
        with_user_priors(default_priors(design, unit, True, lkj), given),
    )


def _count_model(
    design: MixedDesign, counts: Counts, y: Array, given: Any, lkj: Array
) -> WithPriors:
    rows, family = design.own_rows(None), counts.observed.family
    joint = default_prior(family, {"design": rows.x, "y": y, "offset": np.atleast_1d(rows.offset)})[
        0
    ]
    is_joint = not set(given or ()) & set(design.names)
    prior = (
        {COEFFICIENTS: joint}
        if is_joint
        else dict(zip(design.names, joint.marginals(), strict=True))
    )

    def log_likelihood(params: Params) -> Array:
        coef = params[COEFFICIENTS] if is_joint else flatten(params[x] for x in design.names)
        roots = design.relative(unpack(design, params)[0], None)
        return counts.from_rest(roots, np.linalg.inv(design.x_back) @ coef)

    prior = with_user_priors(prior | default_priors(design, 1.0, False, lkj), given)
    return WithPriors(log_likelihood, prior, {COEFFICIENTS: design.names} if is_joint else {})


def _model_of_scales(
    design: MixedDesign, y: Array, own: Array, counts: Counts | None, prior: Any, lkj: Array
) -> WithPriors:
    if counts is None:
        return _gaussian_model(design, y, prior, lkj)
    return _count_model(design, counts, own, prior, lkj)


def default_draws(
    design: MixedDesign, y: Array, own: Array, counts: Counts | None, new_rows: int
) -> tuple[Layout, Array, Array]:
    """Joint draws under the default priors, the same at each call, and their weights.

    They are fewer if the effects, or the rows that they will predict, are very many.
    """
    key, draw_key = jax.random.split(jax.random.key(0))
    inner = infer(key, _model_of_scales(design, y, own, counts, None, DEFAULT_LKJ))
    layout = joint_layout(design, inner.names, True)
    values, weights = inner._thinned(max(2**25 // max(layout.size, new_rows), 200))
    joint = _Joint(design, y, counts, inner.layout, layout)
    return layout, _joint_draws(draw_key, joint, values), weights


def full_bayes(
    key: Array,
    design: MixedDesign,
    y: Array,
    own: Array,
    counts: Counts | None,
    prior: Any,
    lkj: Array,
    effects: bool,
    route: Callable[..., Posterior] | None,
    notes: tuple[str, ...],
) -> ExtendedPosterior:
    """`own` is the response that the model was made with, which centres a prior for counts."""
    lkj, (key, draw_key), accurate = checked(lkj, "lkj", POSITIVE), jax.random.split(key), np.True_
    model = _model_of_scales(design, y, own, counts, prior, lkj)
    if (count := sum(len(x.levels) * len(x.terms) for x in design.factors) * effects) > MAX_EFFECTS:
        raise ValueError(
            f"The draws of {count:,} group effects would not fit in memory. Pass effects=False."
        )
    if counts is not None:
        accurate = ~(
            estimate_counts(counts, design.x_back, design.z_back)[1] >= MAX_INTEGRATION_ERROR
        )
    with warnings.catch_warnings(action="ignore", category=InferenceWarning):
        inner = (route or infer)(key, model)
    layout = joint_layout(design, inner.names, effects)
    values = _joint_draws(
        draw_key, _Joint(design, y, counts, inner.layout, layout), inner._pooled()
    )
    flat = design.names if counts is None else ()
    return ExtendedPosterior.of(
        inner,
        layout,
        values,
        flat,
        fingerprint(y),
        accurate,
        design.factors * effects,
        counts is not None,
        notes,
    )._warn()
