"""Responses drawn from a fitted mixed model."""

import jax
import jax.numpy as jnp

from ...models.binding import Layout
from ...numerics.linalg.blocks import matmul
from ...tracing.inputs import Array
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
