"""The one chain runner: warm-up in windows, then sampling, for any kernel.

On a CPU each chain is its own compiled loop, and chains run on threads, so that none waits for
another's longest trajectory. Accelerators share and vectorise them. Plain calls return to Python
several times a second, which moves the progress bar and lets Ctrl-C through; the draws do not
depend on where those pauses fall.
"""

import concurrent.futures
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
lazy from blackjax.adaptation.step_size import (
    DualAveragingAdaptationState,
    dual_averaging_adaptation,
)
lazy from blackjax.mcmc.hmc import HMCState

from ...models.target import Target
from ...numerics.splitmix import fast_key
from ...tracing.devices import accelerators, on_each
from ...tracing.inputs import Array
from ...tracing.loops import Threads, on_cpu, select
from ...tracing.progress import progress_bar
from ..whitening import Whitening, refit, refit_to_draws
from .kernels import Block, jump, sweep

STATISTICS = ("lp", "energy", "diverging", "n_steps")  # then each block's acceptance rate
_SECONDS_PER_CALL = 0.2


class Plan(NamedTuple):
    name: str
    blocks: tuple[Block, ...]
    windows: tuple[int, ...]  # of warm-up; the whitening is refitted after each but the last
    acceptance: tuple[float, ...]  # to adapt each block to
    draws: int
    thin: int = 1

    @property
    def has_gradients(self) -> bool:
        """Whether each draw comes with the gradient of the whole log density."""
        return self.blocks[0].is_hamiltonian and self.blocks[0].positions is None


class Run(NamedTuple):
    z: Array  # (chains, draws, d)
    whitening: Whitening
    statistics: dict[str, Array]  # each (chains, draws)
    step_size: Array


class _Chain(NamedTuple):
    position: Array
    gradient: Array
    scalars: Array  # the log density, then the state of dual averaging for each block
    key: Array  # the user's key data, the chain's number, and the transitions made so far


class _Stage(NamedTuple):
    """What the chains share during one window."""

    whitening: Whitening
    modes: Array  # None unless chains jump between modes
    settings: Array  # thinning, number of modes, then the target acceptances (0 while sampling)
    blocks: tuple[Block, ...]


@jax.jit(static_argnums=0)
def _advance(
    rows: int, target: Target, stage: _Stage, chain: _Chain, count: Array
) -> tuple[_Chain, Array]:
    """Make `count` recorded transitions, into the first rows of a buffer."""
    free_density = target.prepare()

    def log_density(z: Array) -> Array:
        return free_density(stage.whitening.to_free(z))

    (thin, modes), acceptance = stage.settings[:2].astype(int), stage.settings[2:]
    key, adapting = fast_key(chain.key[:-1]), acceptance[0] > 0
    kernel = sweep(stage.blocks, log_density, stage.whitening)
    _, adapt, _ = dual_averaging_adaptation(acceptance)

    def transition(i: Array, carry: tuple[Any, Any, Array, Array]) -> tuple[Any, Any, Array, Array]:
        state, tuning, diverged, buffer = carry
        step_key = jax.random.fold_in(key, chain.key[-1] + i)
        state, info = kernel(step_key, state, jnp.exp(tuning.log_step_size))
        if stage.modes is not None:
            jumped = jump(jax.random.fold_in(step_key, 99), state, log_density, stage.modes, modes)
            state = select(adapting, state, jumped)
        tuning = select(adapting, adapt(tuning, info.acceptance_rate), tuning)
        diverged = info.diverging | (diverged & (i % thin > 0))
        extras = jnp.array([state.logdensity, info.energy, diverged, info.n_steps], float)
        row = jnp.concatenate([extras, info.acceptance_rate, state.position, state.logdensity_grad])
        return state, tuning, diverged, lax.dynamic_update_index_in_dim(buffer, row, i // thin, 0)

    state = HMCState(chain.position, chain.scalars[0], chain.gradient)
    buffer = jnp.zeros((rows, len(STATISTICS) + len(acceptance) + 2 * len(chain.position)))
    carry = (
        state,
        DualAveragingAdaptationState(*chain.scalars[1:].reshape(5, -1)),
        jnp.array(False),
        buffer,
    )
    state, tuning, _, buffer = lax.fori_loop(0, count * thin, transition, carry)
    scalars = jnp.concatenate([state.logdensity[None], *tuning])
    next_key = jnp.concatenate([chain.key[:-1], chain.key[-1:] + count * thin])
    return _Chain(state.position, state.logdensity_grad, scalars, next_key), buffer


@jax.jit(static_argnums=(0, 1))
def _advance_all(
    rows: int, mesh: Any, target: Target, stage: _Stage, chains: _Chain, count: Array
) -> tuple[_Chain, Array]:
    def on_device(shared: tuple[Target, _Stage, Array], chains: _Chain) -> tuple[_Chain, Array]:
        def one(chain: _Chain) -> tuple[_Chain, Array]:
            return _advance(rows, *shared[:2], chain, shared[2])

        return lax.map(one, chains) if on_cpu() else jax.vmap(one)(chains)

    return on_each(mesh, on_device, (target, stage, count), chains)


class Host:
    """Runs the windows of a plain call in short pieces. Use it as a context manager."""

    def __init__(self, chains: int, progress: bool) -> None:
        self.pool = Threads(min(chains, os.cpu_count() or 1))
        self.stop, self.progress = threading.Event(), progress
        self.bar: Any = None
        self.began, self.done, self.total, self.label = time.perf_counter(), 0, 0, ""
        self.seconds_each = np.inf

    def __enter__(self) -> Host:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop.set()
        self.pool.shutdown(cancel_futures=True)
        if self.bar is not None:
            self.bar.close()

    def begin(self, label: str, total: int) -> None:
        self.label, self.total, self.done, self.seconds_each = label, total, 0, np.inf

    def _show(self) -> None:
        if self.bar is None and time.perf_counter() - self.began > 2:
            self.bar = progress_bar(self.progress, total=self.total, desc=self.label)
        if self.bar is not None and not self.bar.disable:
            if self.bar.desc != self.label or self.done < self.bar.n:
                self.bar.desc = self.label
                self.bar.reset(self.total)
            self.bar.update(self.done - self.bar.n)

    def _drive(
        self, step: Callable[..., Any], chain: _Chain, count: int, rows: int, columns: int
    ) -> Any:
        # A new window can be far slower than the last, so its first piece is a cautious one.
        pieces, left, pace = [], count, 8 * self.seconds_each
        while left and not self.stop.is_set():
            size = int(np.clip(_SECONDS_PER_CALL / pace, 1, min(left, rows)))
            began = time.perf_counter()
            chain, buffer = step(chain, size)
            pieces.append(np.asarray(buffer)[..., :size, :columns].copy())
            self.seconds_each = pace = (time.perf_counter() - began) / size
            left, self.done = left - size, self.done + pieces[-1][..., 0].size
        return jax.device_get(chain), np.concatenate(pieces, -2)

    def advance(
        self, target: Target, stage: _Stage, chains: _Chain, count: int
    ) -> tuple[_Chain, Array]:
        size = chains.position.shape[1]
        rows = int(np.clip(2**19 // size, 1, 1000))
        columns = len(STATISTICS) + len(stage.blocks) + size * (2 if stage.settings[2] > 0 else 1)
        mesh = accelerators(dividing=len(chains.key))
        apart = on_cpu() and mesh is None
        groups = [_Chain(*parts) for parts in zip(*chains, strict=True)] if apart else [chains]
        step = functools.partial(_advance_all, rows, mesh, target, stage)
        if apart:
            step = functools.partial(_advance, rows, target, stage)
            if self.done == 0:
                step(groups[0], 0)  # compiled once, before the threads need it
        futures = [self.pool.submit(self._drive, step, x, count, rows, columns) for x in groups]
        while concurrent.futures.wait(futures, timeout=0.1).not_done:
            self._show()
        self._show()
        results = [future.result() for future in futures]
        return jax.tree.map(lambda *parts: np.stack(parts), *results) if apart else results[0]


def _restart_tuning(chains: _Chain, log_step: Array, xp: Any) -> _Chain:
    """Dual averaging as BlackJAX starts it, at one step size for each block of all chains."""
    zeros = xp.zeros_like(log_step)
    tuning = xp.concatenate([log_step, log_step, zeros + 1, zeros, log_step + np.log(10)])
    scalars = xp.concatenate([chains.scalars[:, :1], xp.tile(tuning, (len(chains.key), 1))], 1)
    return chains._replace(scalars=scalars)


def run_chains(
    plan: Plan,
    key_data: Array,
    target: Target,
    whitening: Whitening,
    starts: Array,
    modes: Array,
    host: Host | None,
) -> Run:
    """Warm up and sample from `starts`, jumping between `modes` unless that is None.

    Without a `host`, all of it is one traced loop.
    """
    xp, (number, size), blocks = np if host else jnp, starts.shape, len(plan.blocks)
    first = len(STATISTICS) + blocks
    numbers = np.stack([np.arange(number), np.zeros(number, int)], 1)
    keys = xp.concatenate([xp.tile(key_data.astype(int), (number, 1)), numbers], 1)
    # Any finite first proposal beats this log density, so no gradient is needed to begin.
    scalars = xp.full((number, 1), -1e300)
    chains = _Chain(whitening.from_free(starts), xp.zeros_like(starts), scalars, keys)
    chains = _restart_tuning(chains, xp.full(blocks, np.log(0.5)), xp)
    lengths = np.array([*plan.windows, plan.draws])

    def window(carry: tuple[Any, ...], index: Array) -> tuple[Any, ...]:
        chains, whitening, _ = carry
        count, warming = xp.asarray(lengths)[index], index < len(plan.windows)
        thin = xp.where(warming & plan.has_gradients, 1, plan.thin)
        counts = xp.stack([thin, 0 if modes is None else len(modes)])
        settings = xp.concatenate([counts, warming * xp.asarray(plan.acceptance)])
        places = None if modes is None else whitening.from_free(modes)
        stage = _Stage(whitening, places, settings, plan.blocks)
        if host:
            chains, records = host.advance(target, stage, chains, int(count))
        else:
            chains, records = _advance_all(max(lengths), None, target, stage, chains, count)
        chains = _restart_tuning(chains, chains.scalars[:, 1 + blocks : 1 + 2 * blocks].mean(0), xp)
        refitting = index < len(plan.windows) - 1
        if len(plan.windows) == 1 or (host and not refitting):
            return chains, whitening, records
        # The start of a window still remembers the last whitening, or the starting point.
        row = xp.arange(records.shape[1])[None, :, None]
        weights = ((row >= count // 5) & (row < count)).astype(float)
        z, gradients = records[..., first:-size], records[..., -size:]
        if plan.has_gradients:
            new = refit(whitening, z, gradients, weights)
        else:
            new = refit_to_draws(whitening, z, weights)
        new = new if host else select(refitting, new, whitening)
        chains = chains._replace(
            position=new.from_free(whitening.to_free(chains.position)),
            gradient=new.gradient_from_free(whitening.gradient_to_free(chains.gradient)),
        )
        return chains, new, records

    carry: Any = chains, whitening, None
    if host:
        host.begin(plan.name.upper(), number * int(lengths.sum()))
        for index in np.arange(len(lengths)):
            carry = window(carry, index)
    else:
        carry = *carry[:2], jnp.zeros((number, max(lengths), first + 2 * size))
        carry = lax.fori_loop(0, len(lengths), lambda index, carry: window(carry, index), carry)
    chains, whitening, records = carry
    statistics = {name: records[:, : plan.draws, i] for i, name in enumerate(STATISTICS)}
    rates, steps = (
        records[:, : plan.draws, first - blocks : first],
        chains.scalars[0, 1 : 1 + blocks],
    )
    statistics["acceptance_rate"] = rates if plan.name == "gibbs" else rates[..., 0]
    z = records[:, : plan.draws, first : first + size]
    return Run(z, whitening, statistics, xp.exp(steps if plan.name == "gibbs" else steps[0]))
