"""The likelihood of a binomial or Poisson mixed model, and its maximum."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...numerics.linalg.blocks import matmul, segment_sum, take
from ...numerics.linalg.dense import solve_cholesky
from ...numerics.maximise import maximise
from ...tracing.inputs import Array
from ..field import Field, Observed, Point, find_mode
from .design import MixedDesign
from .elimination import Roots, System
from .estimation import Estimates, describe_effects, settle
from .simulation import draw_noise
from .structure import Structure
from .variances import Blocks, on_diagonal, to_roots


class GroupEffects(Field):
    z: Structure
    roots: Roots

    def system(self, weights: Array, right: Array) -> System:
        return System(
            self.z.pattern, self.z.gram(weights), self.z.project(right[None]), jnp.zeros((1, 1))
        )

    def solve(self, weights: Array, right: Array) -> Array:
        return self.z.expand(self.system(weights, right).means(self.roots))

    def log_det(self, weights: Array) -> Array:
        return self.system(weights, jnp.zeros_like(weights)).eliminate(self.roots)[1]


class Counts(eqx.Module):
    """The log likelihood with the effects integrated out. A point holds each Λ, and then β."""

    observed: Observed
    x: Array
    offset: Array
    z: Structure
    values: tuple[Array, ...]
    codes: tuple[Array, ...]
    blocks: Blocks = eqx.field(static=True)
    nodes: int = eqx.field(static=True)

    @classmethod
    def of(cls, design: MixedDesign, observed: Observed, nodes: int) -> Counts:
        rows = design.x, design.offset, design.z, design.values, design.codes
        return cls(observed, *rows, design.blocks, nodes)

    def field(self, roots: Roots, beta: Array) -> GroupEffects:
        base = beta @ self.x + (0.0 if self.offset is None else self.offset)
        return GroupEffects(self.observed, base, self.z, list(roots))

    def beyond_laplace(self, field: GroupEffects, mode: Point, nodes: int) -> Array:
        """What adaptive Gauss-Hermite quadrature adds along each effect, with the others fixed.

        For one scalar factor that is the whole integral. Otherwise it gauges Laplace's error.
        """
        abscissae, heights = np.polynomial.hermite_e.hermegauss(nodes)
        scores, masses = abscissae[:, None], heights[:, None] / heights.sum()
        eta, weights, total = field.base + mode.f, field.working(mode.f)[0], jnp.zeros(())
        factors = zip(field.roots, self.values, self.codes, self.z.pattern.sizes, strict=True)
        for root, values, codes, (_, count) in factors if nodes > 1 else ():
            for z in matmul(root.T, values):
                centre, precision = segment_sum(
                    jnp.stack([z * mode.pull, z * z * weights]), codes, count
                )
                sd = (1 + precision) ** -0.5
                moved = eta[None] + scores * (z * take(sd, codes))[None]
                rise = segment_sum(
                    self.observed.kernel(moved) - self.observed.kernel(eta)[None], codes, count
                )
                rise += scores**2 / 2 - scores * sd[None] * (centre[None] + scores * sd[None] / 2)
                total += jax.nn.logsumexp(rise + np.log(masses), 0).sum()
        return total

    @jax.jit
    def from_rest(self, roots: Roots, beta: Array, local: bool = False) -> Array:
        mode = find_mode(field := self.field(roots, beta))
        return (
            field.laplace(mode)
            + self.beyond_laplace(field, mode, self.nodes)
            + self.observed.constant()
        )

    def rest_of(self, design: MixedDesign, fit: Any) -> Array:
        return np.linalg.solve(design.x_back, fit.coef)

    def unpack(self, point: Array) -> tuple[Roots, Array]:
        return to_roots(self.blocks, point), point[len(point) - len(self.x) :]

    def prepare(self) -> Any:
        return lambda point: self.from_rest(*self.unpack(point))

    @property
    def width(self) -> int:
        return max(self.nodes * self.x.shape[1], self.z.pattern.crossed**2)

    def starts(self) -> Array:
        """Effects with an sd of about ½, and β from the observations near which the link is."""
        sizes = zip(self.blocks, self.z.pattern.sizes, strict=True)
        parts = [
            on_diagonal((x,)) * np.sqrt(self.x.shape[1] / count) / 2 for x, (_, count) in sizes
        ]
        eta = self.observed.guess() - (0.0 if self.offset is None else self.offset)
        return jnp.concatenate([np.arcsinh(np.concatenate(parts)), self.x @ eta])[None]

    def draw(self, key: Array, design: MixedDesign, roots: Roots, coef: Array) -> list[Array]:
        """The effects from their Laplace approximation, centred at the posterior mean."""
        f = find_mode(field := self.field(roots, jnp.linalg.solve(design.x_back, coef))).f
        (weights, right), (drawn, noise) = field.working(f), draw_noise(key, design, roots, None)
        right += (
            field.skew(f)
            - weights * self.z.expand(drawn)
            - jnp.sqrt(jnp.maximum(weights, 0)) * noise
        )
        return [
            a + b for a, b in zip(drawn, field.system(weights, right).means(roots), strict=True)
        ]


@jax.jit
def estimate_counts(model: Counts, x_back: Array, z_back: Roots) -> tuple[Estimates, Array]:
    """Also how far a better integral would move them, in standard errors."""
    best = maximise(model, model.starts())
    point, singular, status = settle(best, model.blocks, may_grow=False)
    roots, beta = model.unpack(point)
    system = (field := model.field(roots, beta)).system(*field.working(find_mode(field).f))
    effects = describe_effects(roots, system.means(roots), system.covariances(roots), z_back, 1.0)

    def gain(point: Array) -> Array:
        mode = find_mode(field := fixed.field(*fixed.unpack(point)))
        finer, used = (fixed.beyond_laplace(field, mode, n) for n in (model.nodes + 8, model.nodes))
        return finer - used

    fixed, cov = jax.lax.stop_gradient(model), solve_cholesky(best.root, jnp.eye(len(point)))
    moves = cov @ jax.grad(gain)(jax.lax.stop_gradient(point)) / jnp.sqrt(jnp.diagonal(cov))
    start = len(point) - len(beta)
    cov, df = x_back @ cov[start:, start:] @ x_back.T, jnp.full(len(beta), jnp.inf)
    found = status, best.steps, singular, -2 * best.value, x_back @ beta, cov, df, None, None
    return Estimates(*found, *effects), jax.lax.stop_gradient(jnp.max(abs(moves)))
