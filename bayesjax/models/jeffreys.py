"""The density of Jeffreys' prior for a traced model."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.linalg.dense import cholesky
from ..numerics.newton import SINGULAR, scatter
from ..tracing.inputs import Array, as_float, is_traced, namespace
from ..tracing.program import Program
from .binding import Binding, Layout
from .information import expected_information


def _half_log_det(matrix: Array) -> Array:
    """-inf if the matrix is singular to within rounding."""
    pivots = jnp.diagonal(cholesky(matrix))
    regular = jnp.all(pivots**2 > SINGULAR * jnp.diagonal(matrix))
    return jnp.where(regular, jnp.sum(jnp.log(pivots)), -jnp.inf)


class JeffreysTerm(eqx.Module):
    """½ log det I for each block, from a program whose results have `law` and `log_jacobian`."""

    held: Array  # the unconstrained point at which the other blocks are held
    copies: Array  # how many observations share each element of the law
    blocks: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @classmethod
    def bind(cls, binding: Binding, program: Program) -> JeffreysTerm:
        model, free = binding.model, binding.free
        blocks = tuple(
            tuple(
                free.positions(x for name in block for x in model.labels.get(name, [name])).tolist()
            )
            for block in model.blocks
        )
        copies = as_float(model.copies(program.code.shapes.law, binding.data), "weights")
        term = cls(binding.complete(model.held, "at"), copies, blocks)
        if model.held is None and len(blocks[0]) < free.size:
            term._refuse_if_entangled(program, free)
        return term

    def _parts(self, program: Program) -> Callable[[Array, Array], list[tuple[Array, Array]]]:
        """At a point, and another where the rest are held: each block's matrix and log density."""
        evaluate, moving = program.prepare(), program.code.varies.law

        def part(x: Array, held: Array, block: np.ndarray) -> tuple[Array, Array]:
            def at(inside: Array) -> Any:
                return evaluate(inside if is_all else jnp.asarray(held).at[block].set(inside))

            is_all = len(block) == len(x)
            inside = x if is_all else x[block]
            matrix = expected_information(lambda u: at(u).law, inside, moving, self.copies)
            # The density of the unconstrained coordinates, carried back to the parameters.
            outside = 0.0 if is_all else evaluate(held).log_jacobian
            return matrix, _half_log_det(matrix) - at(inside).log_jacobian + outside

        return lambda x, held: [part(x, held, np.array(block)) for block in self.blocks]

    def prepare(self, program: Program) -> Callable[[Array], Array]:
        """The log density of the parameters, as a function of their unconstrained coordinates."""
        parts = self._parts(program)
        return lambda x: sum(value for _, value in parts(x, self.held))

    @jax.jit
    def _survey(self, program: Program, points: Array, others: Array) -> list[tuple[Array, Array]]:
        return jax.vmap(self._parts(program))(points, others)

    def _refuse_if_entangled(self, program: Program, free: Layout) -> None:
        """The independence form is defined only if no block's shape depends on the others."""
        a, b = (0.1 * np.cos(np.arange(free.size) * 2.4 + i) for i in (1, 2))
        parts = self._survey(
            program, np.stack([0 * a, a, 0 * a, a]), np.stack([0 * b, 0 * b, b, b])
        )
        for block, (_, values) in zip(self.blocks, [] if is_traced(parts) else parts, strict=False):
            if abs(np.asarray(values) @ [1, -1, -1, 1]) > 1e-7:
                names = free.describe(np.isin(np.arange(free.size), block))
                raise ValueError(
                    f"Jeffreys' prior for {names} changes shape with the other parameters. Put "
                    "them in one block, or say where to hold the others with Jeffreys(at={...})."
                )

    def refuse_if_singular(self, program: Program, start: Array, free: Layout) -> None:
        """Raise if the prior is zero or undefined near `start`, and say why."""
        points = namespace(start).stack([start, start + 0.01 * scatter(0, free.size)])
        parts = jax.device_get(self._survey(program, points, np.stack([self.held] * 2)))
        for block, (matrices, values) in zip(self.blocks, parts, strict=True):
            if not np.isfinite(matrices).all(axis=(1, 2)).any():
                raise ValueError(
                    "The Fisher information is not finite near the start. If the likelihood is a "
                    "bj.Custom, check that its density adds up to 1."
                )
            if not np.isfinite(values).any():
                matrix = np.nan_to_num(matrices[-1])
                sd = np.sqrt(np.maximum(np.diagonal(matrix), 1e-300))
                sizes, vectors = np.linalg.eigh(matrix / sd / sd[:, None])
                null = (vectors[:, sizes <= max(sizes[0], 1e-10)] ** 2).sum(1) > 1e-6
                names = free.describe(np.isin(np.arange(free.size), np.array(block)[null]))
                raise ValueError(
                    f"The Fisher information is singular: {names} are not identified, or there "
                    "are too few observations. Jeffreys' prior is then zero everywhere, and the "
                    "posterior improper. Drop a parameter, or give them proper priors."
                )
