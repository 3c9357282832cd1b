"""A fit of a marginalised model, completed with the values that were integrated out."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.families.real import Normal
from ..latent.conditional import Joint, conditional_mode
from ..models.problem import Problem
from ..models.target import Target
from ..numerics.splitmix import hash_each
from ..tracing.loops import batch_size, map_in_batches
from .fit import Conditional, Fit, Uncertainty
from .integration import integration_error, judged

_WIDEST = 0.75  # the standard error of a logarithm or a logit


@jax.jit(static_argnums=5)
def _all_coordinates(
    outer: Target, joint: Joint, whole: Target, law: Uncertainty, order: jax.Array, has_df: bool
) -> tuple[jax.Array, Uncertainty]:
    """The values and the law of all the parameters. `order` sorts (θ, u) as the model does."""
    evaluate, count = outer.program.prepare(), len(law.loc)

    def conditional(x: jax.Array) -> tuple[tuple[jax.Array, jax.Array], Any]:
        mode = conditional_mode(joint, theta := evaluate(x).values)[0]
        factor = joint.factor(joint.derivatives(joint.given(theta), mode)[2])
        return (mode, factor.variances()), factor

    (mode, variances), linear, factor = jax.linearize(conditional, law.loc, has_aux=True)
    slopes, variance_slopes = map_in_batches(linear, law.spread.T, batch_size(joint.program.width))

    def merged(first: Any, second: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.broadcast_to(first, (count, *second.shape[1:])), second])[order]

    df = 2 * variances**2 / jnp.maximum((variance_slopes**2).sum(0), 1e-12 * variances**2)
    positions = jnp.argsort(order)[count:]
    given = Conditional(
        factor, positions, merged(0.0, variances), merged(1.0, df) if has_df else None
    )
    at_mode = whole.evaluate(loc := merged(law.loc, mode))
    # At or near a boundary, such as a variance of zero, the first order misses the uncertainty.
    is_linear = outer.is_real | (jnp.linalg.norm(law.spread, axis=1) < _WIDEST)
    is_known = merged(law.is_known, jnp.full(len(mode), (law.is_known & is_linear).all()))
    spread = merged(law.spread, slopes.T)
    return at_mode.values, Uncertainty(loc, spread, is_known, at_mode.supports, given)


def with_latent_values(problem: Problem, fit: Fit, data: Any) -> Fit:
    model, law = problem.model, fit.uncertainty
    if law is None:
        raise ValueError("Over 500 parameters are left to maximise. Integrate out more of them.")
    whole = Problem(model.base, data)
    if whole.target.has_moving_supports:
        raise ValueError(
            "The support of one parameter depends on another, so the latent values have no "
            "standard errors. Use bj.infer on the marginalised model."
        )

    def shown(names: Any) -> tuple[str, ...]:
        return tuple(x for name in names for x in model.labels.get(name, [name]))

    integrated, flat = shown(model.latent), shown(model.flat)
    order = np.argsort(whole.free.positions([*problem.free.names, *integrated]))
    has_df = bool(flat) and isinstance(whole.law, Normal)
    values, uncertainty = _all_coordinates(
        problem.target, model.joint, whole.target, law, order, has_df
    )
    if flat:
        is_flat = np.isin(np.arange(len(order)), whole.free.positions(flat))
        uncertainty = dataclasses.replace(uncertainty, is_known=uncertainty.is_known | is_flat)
    error = integration_error(problem.target, model.joint, model.nodes, law.loc, law.spread)[0]
    fields = {field.name: getattr(fit, field.name) for field in dataclasses.fields(fit)}
    return dataclasses.replace(
        Fit(**fields),
        **judged(fit.ok, error),
        values=values * jnp.where(jnp.isnan(fit.log_density), jnp.nan, 1.0),
        uncertainty=uncertainty,
        layout=whole.layout,
        is_discrete=whole.target.is_discrete,
        design=_design(whole, flat) if flat else None,
        latent_names=tuple(name for name in integrated if name not in flat),
        flat_names=flat,
        nodes=model.nodes,
    )


def _design(whole: Problem, coefficients: tuple[str, ...]) -> jax.Array:
    """A hash of how the coefficients move the mean of the observations, whatever their order."""
    positions = whole.free.positions(coefficients)

    def mean(x: jax.Array) -> jax.Array:
        return whole.model.law(whole.from_free(x)[0], whole.data).mean()

    return _hash_slopes(whole.trace(mean, whole.free.size), positions)


@jax.jit
def _hash_slopes(program: Any, positions: jax.Array) -> jax.Array:
    origin = jnp.zeros(program.code.size)
    linear = jax.linearize(jax.lax.stop_gradient(program).prepare(), origin)[1]
    slopes = jax.lax.map(lambda i: linear(origin.at[i].set(1.0)), positions)
    return hash_each(slopes.astype(np.float32).astype(float)).sum()
