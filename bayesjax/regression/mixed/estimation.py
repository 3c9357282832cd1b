"""REML and ML estimates of a linear mixed model, with Satterthwaite's degrees of freedom."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...models.data import fingerprint
from ...numerics.linalg.blocks import matmul, product, transpose
from ...numerics.linalg.dense import solve_lower
from ...numerics.maximise import maximise
from ...numerics.newton import Optimum, Status
from ...tracing.inputs import Array, is_traced, namespace
from ...tracing.loops import batch_size, differentiable_in_batches
from .design import MixedDesign
from .elimination import Roots
from .gaussian import Gaussian, SerialRows, project_out, regress
from .variances import Blocks, on_diagonal


class Estimates(NamedTuple):
    """A fit in the user's units. The effects include the empty groups that pad a factor."""

    status: Array
    steps: Array
    singular: Array
    criterion: Array
    coef: Array
    coef_cov: Array
    df: Array
    residual_sd: Array
    phi: Array
    roots: tuple[Array, ...]  # of each factor's covariance
    effects: tuple[Array, ...]  # (columns, groups)
    effect_vars: tuple[Array, ...]


def _prepare(design: MixedDesign, y: Array, reml: Array) -> tuple[Gaussian, Array, Array]:
    xp, y = namespace(design, y), design.weigh(y)
    shift, size = design.x @ y, xp.sqrt(y @ y / len(y))
    y = y - shift @ design.x
    source: Any
    if design.serial is not None:
        source = SerialRows(design.serial, design.z, xp.concatenate([design.x, y[None]]))
    elif design.reduction is not None:
        source, more = design.reduction.complete(design.z, y)
        shift = shift + more
    constant = -2 * reml * namespace(design).linalg.slogdet(design.x_back)[1]
    constant -= 0.0 if design.scale is None else 2 * xp.log(design.scale).sum()
    freedom = design.rows - reml * len(design.names)
    return Gaussian(source, reml, freedom, constant, design.blocks), shift, size


def likelihood(design: MixedDesign, y: Array, reml: bool) -> tuple[Gaussian, Array, Array]:
    """The likelihood of y - Xβ₀, which cannot cancel as y's would; that β₀; and the size of y."""
    prepare = jax.jit(_prepare) if is_traced(design, y) else _prepare
    return prepare(design, y, np.float64(reml))


def settle(best: Optimum, blocks: Blocks, may_grow: bool) -> tuple[Array, Array, Array]:
    """The point with its zeros made exact, whether a covariance is singular, and the status.

    If `may_grow`, a search that levels off as Λ grows has found a residual variance of zero.
    """
    diagonal, count = on_diagonal(blocks), len(on_diagonal(blocks))
    x, is_variance = jax.lax.stop_gradient(best.point), np.arange(len(best.point)) < count
    # Where the slope in a variance is zero at zero, the search only creeps towards it.
    drifts = (best.status == Status.ESCAPING) & (best.drift != 0)
    is_zero = is_variance & (abs(x) < jnp.where(drifts, 0.05, 1e-6))
    point, grows = (
        best.point - jnp.where(is_zero, x, 0.0),
        drifts & is_variance & ~is_zero & may_grow,
    )
    singular = jnp.any(diagonal & (abs(point[:count]) < 1e-4)) | grows.any()
    fades = (best.status == Status.ESCAPING) & jnp.all(
        ~drifts | is_zero | grows | (may_grow & (x < 0))
    )
    # A singular covariance has many factors, so the Hessian in them can be singular too.
    is_answer = fades | (singular & (best.status == Status.SINGULAR))
    return point, singular, jnp.where(is_answer, Status.CONVERGED, best.status)


def describe_effects(
    roots: Roots, means: Roots, covariances: Roots, z_back: Roots, sigma: Array
) -> tuple[tuple[Array, ...], ...]:
    """The last three of the `Estimates`."""
    backs = [back[:, :, None] for back in z_back]
    spreads = zip(backs, covariances, strict=True)
    return (
        tuple(sigma * matmul(back, root) for back, root in zip(z_back, roots, strict=True)),
        tuple(product(back, b[:, None])[:, 0] for back, b in zip(backs, means, strict=True)),
        tuple(sigma**2 * jnp.diagonal(product(x, cov, transpose(x))).T for x, cov in spreads),
    )


@jax.jit
def _estimate(
    model: Gaussian, shift: Array, size: Array, x_back: Array, z_back: Roots
) -> Estimates:
    best = maximise(model, jax.lax.stop_gradient(model).starts())
    point, singular, status = settle(best, model.blocks, may_grow=True)
    roots, phi = model.unpack(point)
    local = model.expand(roots) if model.has_one_level else None

    def log_variances(point: Array) -> tuple[Array, tuple[Array, ...]]:
        moved = model.unpack(point)
        matrix, log_det = local.at(moved[0])[:2] if local else model.reduce(*moved)
        variance = project_out(matrix, log_det, model.reml)[0] / model.freedom
        beta, inverse = regress(matrix)
        cov = variance * matmul(x_back, inverse, x_back.T)
        return jnp.log(jnp.diagonal(cov)), (beta, cov, jnp.sqrt(variance))

    # 2 / df is the variance of log se², which has independent parts from σ and from the rest.
    slopes, (beta, cov, sigma) = jax.jacfwd(log_variances, has_aux=True)(point)
    df = 2 / (2 / model.freedom + jnp.sum(solve_lower(best.root, slopes.T) ** 2, 0))
    if local:
        moments = local.means(jnp.append(-beta, 1.0)), local.covariances
    else:
        system = model.system(phi)[0].joined().combine(jnp.append(-beta, 1.0))
        moments = system.means(roots), system.covariances(roots)
    effects = describe_effects(roots, *moments, z_back, sigma)
    status = jnp.where((sigma > 1e-14 * size) | jnp.isnan(size), status, Status.ESCAPING)
    coef = matmul(x_back, (beta + shift)[:, None])[:, 0]
    phi = model.source.serial.per_unit(phi) if isinstance(model.source, SerialRows) else None
    return Estimates(
        status, best.steps, singular, -2 * best.value, coef, cov, df, sigma, phi, *effects
    )


def _from_response(design: MixedDesign, y: Array, reml: Array) -> tuple[Estimates, Array]:
    return _estimate(*_prepare(design, y, reml), design.x_back, design.z_back), fingerprint(y)


@jax.jit
def _from_traced(design: MixedDesign, y: Array, reml: Array) -> tuple[Estimates, Array]:
    return differentiable_in_batches(_from_response, batch_size(16 * design.rows))(design, y, reml)


def estimate(design: MixedDesign, y: Array, reml: bool) -> tuple[Estimates, Array]:
    """The estimates and the response's fingerprint. A concrete response is reduced on the host."""
    return (_from_traced if is_traced(design, y) else _from_response)(design, y, np.float64(reml))
