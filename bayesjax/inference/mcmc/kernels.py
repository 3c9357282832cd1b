"""Transitions in whitened coordinates, built from BlackJAX's kernels.

Each takes a key, a BlackJAX `HMCState`, the log density and a step size, and returns the next state
and a `Record`. A `Block` applies one of them, or a proposal of the user's, to some coordinates.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
lazy import blackjax
lazy from blackjax.mcmc.proposal import safe_energy_diff, static_binomial_sampling
lazy from blackjax.mcmc.random_walk import RWState, build_rmh

from ...tracing.inputs import Array
from ...tracing.program import Program
from ..whitening import Whitening

type LogDensityFn = Callable[[Array], Array]


class Record(NamedTuple):
    energy: Array
    diverging: Array
    n_steps: Array
    acceptance_rate: Array


type Transition = Callable[[Array, Any, Array], tuple[Any, Record]]


def _record(state: Any, info: Any) -> tuple[Any, Record]:
    steps = info.num_integration_steps
    return state, Record(info.energy, info.is_divergent, steps, info.acceptance_rate)


def _rotating_integrator(log_density: LogDensityFn, _: Any) -> Callable[[Any, Array], Any]:
    """Split HMC: follow the standard normal's flow exactly, and kick with what is left over.

    Leapfrog needs more steps as the dimension grows, even for a normal posterior. This needs one.
    """

    def step(state: Any, angle: Array) -> Any:
        z, momentum, _, gradient = state
        momentum = momentum + angle / 2 * (gradient + z)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        z, momentum = cos * z + sin * momentum, cos * momentum - sin * z
        height, gradient = jax.value_and_grad(log_density)(z)
        return type(state)(z, momentum + angle / 2 * (gradient + z), height, gradient)

    return step


def hmc(key: Array, state: Any, log_density: LogDensityFn, step_size: Array) -> tuple[Any, Any]:
    """About a quarter turn, after which a draw from a normal law is independent of the last."""
    length_key, key = jax.random.split(key)
    jitter, rounding = jax.random.uniform(length_key, (2,))
    angle = jnp.pi * (0.42 + 0.16 * jitter)
    steps = jnp.clip(jnp.floor(angle / step_size + rounding), 1, 32).astype(int)
    kernel = blackjax.hmc.build_kernel(_rotating_integrator)
    metric = jnp.ones_like(state.position)
    return _record(*kernel(key, state, log_density, angle / steps, metric, steps))


def nuts(key: Array, state: Any, log_density: LogDensityFn, step_size: Array) -> tuple[Any, Any]:
    kernel = blackjax.nuts.build_kernel()
    return _record(*kernel(key, state, log_density, step_size, jnp.ones_like(state.position)))


def _hastings(
    key: Array, state: Any, log_density: LogDensityFn, propose: Any, log_proposal: Any = None
) -> tuple[Any, Record]:
    before = RWState(state.position, state.logdensity)
    after, info = build_rmh()(key, before, log_density, propose, log_proposal)
    record = Record(jnp.nan, jnp.array(False), 1, info.acceptance_rate)
    return state._replace(position=after.position, logdensity=after.logdensity), record


def metropolis(key: Array, state: Any, log_density: LogDensityFn, step_size: Array) -> Any:
    """A random walk with normal steps."""

    def propose(key: Array, z: Array) -> Array:
        return z + step_size * jax.random.normal(key, z.shape)

    return _hastings(key, state, log_density, propose)


KERNELS = frozendict(hmc=hmc, nuts=nuts, metropolis=metropolis)


class Block(eqx.Module):
    """One step of a sweep: a kernel's name, or "proposal" with the programs of one."""

    kind: str = eqx.field(static=True)
    positions: tuple[int, ...] | None = eqx.field(static=True, default=None)  # None for all
    programs: tuple[Program, ...] = ()

    @property
    def is_hamiltonian(self) -> bool:
        return self.kind in ("hmc", "nuts")

    def prepare(self, log_density: LogDensityFn, whitening: Whitening) -> Transition:
        if self.kind == "proposal":
            return self._from_proposal(log_density, whitening)
        kernel = KERNELS[self.kind]
        if self.positions is None:
            return lambda key, state, step_size: kernel(key, state, log_density, step_size)
        return self._on_subspace(kernel, log_density, whitening)

    def _on_subspace(
        self, kernel: Any, log_density: LogDensityFn, whitening: Whitening
    ) -> Transition:
        """Move along orthonormal directions that change only this block, which whiten it too."""
        positions, is_dense = np.array(self.positions), whitening.inverse.ndim == 2
        basis = jnp.linalg.qr(jnp.asarray(whitening.inverse)[positions].T)[0] if is_dense else None

        def transition(key: Array, state: Any, step_size: Array) -> tuple[Any, Record]:
            z = state.position
            start = z @ basis if is_dense else z[positions]

            def place(u: Array) -> Array:
                return z + basis @ (u - start) if is_dense else z.at[positions].set(u)

            def conditional(u: Array) -> Array:
                return log_density(place(u))

            slope = jax.grad(conditional)(start) if self.is_hamiltonian else jnp.zeros_like(start)
            inner = type(state)(start, state.logdensity, jnp.nan_to_num(slope))
            inner, record = kernel(key, inner, conditional, step_size)
            moved = state._replace(position=place(inner.position), logdensity=inner.logdensity)
            return moved, record._replace(energy=jnp.nan)

        return transition

    def _from_proposal(self, log_density: LogDensityFn, whitening: Whitening) -> Transition:
        """Metropolis-Hastings. An exact conditional is the proposal that is always accepted."""
        draw, density = (program.prepare() for program in self.programs)

        def propose(key: Array, z: Array) -> Array:
            words = jax.random.bits(key, (2,), jnp.uint32).astype(float)
            return whitening.from_free(draw(jnp.concatenate([words, whitening.to_free(z)])))

        def log_proposal(old: Any, new: Any) -> Array:
            return density(jnp.concatenate([whitening.to_free(x.position) for x in (old, new)]))

        return lambda key, state, _: _hastings(key, state, log_density, propose, log_proposal)


def sweep(blocks: tuple[Block, ...], log_density: LogDensityFn, whitening: Whitening) -> Transition:
    """Each block in turn. Step sizes and acceptance rates have an entry for each."""
    transitions = [block.prepare(log_density, whitening) for block in blocks]

    def transition(key: Array, state: Any, step_sizes: Array) -> tuple[Any, Record]:
        records = []
        for i, step in enumerate(transitions):
            state, record = step(
                jax.random.fold_in(key, 100 + i) if i else key, state, step_sizes[i]
            )
            records.append(record)
        energy, diverging, steps, rates = zip(*records, strict=True)
        return state, Record(sum(energy), sum(diverging) > 0, sum(steps), jnp.stack(rates))

    return transition


def jump(key: Array, state: Any, log_density: LogDensityFn, modes: Array, count: Array) -> Any:
    """A Metropolis step by the difference of two of the first `count` modes.

    The pair is drawn without regard to the state, so the proposal is symmetric, and the chain
    spends time in each mode by its true mass, not by an estimate of it.
    """
    pair_key, key = jax.random.split(key)
    first, second = jax.random.uniform(pair_key, (2,))
    origin = (first * count).astype(int)
    goal = (origin + 1 + (second * (count - 1)).astype(int)) % count
    proposal = blackjax.hmc.init(state.position + modes[goal] - modes[origin], log_density)
    log_ratio = safe_energy_diff(-state.logdensity, -proposal.logdensity)
    return static_binomial_sampling(key, log_ratio, state, proposal)[0]
