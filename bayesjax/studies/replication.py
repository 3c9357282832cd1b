"""`study`: a function of a random key, many times, in chunks, on every device."""

import collections
import contextlib
import functools
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from jax.experimental import multihost_utils

from ..distributions.region import Region
from ..inference.result import Result, watching
from ..inference.summary import side_by_side
from ..tracing.devices import mesh_of
from ..tracing.inputs import MAX_STORED, Array, as_key, as_size, is_key, is_traced, require_float64
from ..tracing.loops import Threads, transforming
from ..tracing.program import Program, trace
from ..tracing.progress import progress_bar
from ..tracing.rows import Block, block_for
from .results import Study, Tally, replicate_key

MAX_REPLICATES, MAX_SETTINGS = 2**32, 10**6


def _outcome(
    function: Callable[..., Any], key: Array, setting: dict[str, Any]
) -> tuple[Any, Array]:
    """What the function returns, and whether that is a failure."""
    with watching() as flags:
        found = function(key, **setting)
    if isinstance(found, dict):
        flags = [found["ok"]] if "ok" in found else flags
        found = collections.OrderedDict(found)  # which JAX does not sort
    for leaf in jax.tree.leaves(found, is_leaf=lambda x: isinstance(x, Result | Region)):
        if not isinstance(
            leaf, Result | Region | jax.Array | np.ndarray | np.generic | float | int
        ):
            raise TypeError(f"The function must return numbers, but returned {leaf!r}.")
        number = leaf.lower if isinstance(leaf, Region) else leaf
        flags.append(leaf.ok if isinstance(leaf, Result) else number == number)
    if not jax.tree.leaves(found):
        raise TypeError(f"The function must return numbers, but returned {found!r}.")
    return found, ~jnp.stack([jnp.all(flag) for flag in flags]).all()


class _Programs:
    """A function at each setting, as a program of the numbers (setting, replicate).

    Settings are traced, so that one program serves them all. If the function cannot take that, as
    when one is a shape or text, each has its own; those that are alike still compile once.
    """

    def __init__(self, function: Callable[..., Any], key: Array, over: dict[str, list]) -> None:
        self.function, self.key, self.over = function, key, over
        self.at = functools.lru_cache(maxsize=2)(self._trace)

    def _trace(self, setting: int | None) -> Program:
        def replicate(row: Array) -> tuple[Any, Array]:
            index, shape = row.astype(jnp.uint32), tuple(map(len, self.over.values()))
            places: Any
            columns: Any
            if setting is None:
                places = jnp.unravel_index(index[0], shape)
                columns = [jnp.asarray(np.array(x)) for x in self.over.values()]
            else:
                places, columns = np.unravel_index(setting, shape), list(self.over.values())
            chosen = {k: x[i] for k, x, i in zip(self.over, columns, places, strict=True)}
            return _outcome(self.function, replicate_key(self.key, *index), chosen)

        program = trace(replicate, 2, rules=False, written=self.function)
        if is_traced(program):
            raise TypeError("study is a plain call. Under a transformation, use jax.vmap.")
        return program

    @functools.cached_property
    def _shared(self) -> Program | None:
        try:
            return self._trace(None) if self.over else None
        except TypeError, IndexError, ValueError:
            return None

    def __getitem__(self, setting: int) -> Program:
        return self._shared or self.at(setting)


def _require_agreement(*facts: Any) -> None:
    """Hosts that differed would mix their answers, or wait for each other for ever."""
    leaves = (jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(facts))
    mark = zlib.crc32(b"".join(np.asarray(x).tobytes() for x in leaves))
    if np.ptp(multihost_utils.process_allgather(np.int64(mark))):
        raise ValueError("Every process must call study with the same key, data and options.")


def _grid(over: Any) -> dict[str, list[Any]]:
    if not isinstance(over, Mapping | None):
        raise TypeError("over must be a dict of lists, such as {'n': [10, 100]}.")
    grid = {}
    values: Any
    for name, values in (over or {}).items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise TypeError(f"over[{name!r}] must be a list of settings, but is {values!r}.")
        is_column = hasattr(values, "__array__") and np.ndim(values) == 1
        grid[name] = np.asarray(values).tolist() if is_column else list(values)
    return grid


class _Runner:
    """Runs chunks of replicates, several at once where threads help, and yields them in order."""

    def __init__(
        self, programs: _Programs, spares: _Programs | None, replicates: int, chunk: int | None
    ) -> None:
        self.programs, self.spares, self.replicates, self.chunk = (
            programs,
            spares,
            replicates,
            chunk,
        )
        self.shapes = programs[0].code.shapes[0]
        self.workers = (os.cpu_count() or 1) if jax.device_count() == 1 else 1

    def _block(self, program: Program) -> Block:
        if jax.tree.map(np.shape, program.code.shapes[0]) != jax.tree.map(np.shape, self.shapes):
            raise ValueError("The function, and any fallback, must always return the same shapes.")
        block = block_for(program.width, 2, mesh_of(jax.devices()))
        each = -(-min(self.replicates, self.chunk or self.replicates) // block.devices)
        # A batch waits for its slowest member, so large analyses go one by one.
        return block._replace(
            size=1 if block.size <= 8 else min(block.size, 1 << (each - 1).bit_length())
        )

    def _run(self, program: Program, block: Block, setting: int, numbers: Array) -> Any:
        rows = np.column_stack([np.full(len(numbers), setting), numbers])
        parts = [
            block.run(program, rows[i : i + block.rows]) for i in range(0, len(rows), block.rows)
        ]
        return jax.tree.map(lambda *x: np.concatenate(x), *parts)

    def _mend(self, setting: int, numbers: Array, running: Any) -> tuple[int, Any, Array]:
        found = running.result()
        if self.spares and len(again := np.flatnonzero(found[1])):
            spare = self.spares[setting]
            better = self._run(spare, self._block(spare), setting, numbers[again])
            for old, new in zip(*map(jax.tree.leaves, (found, better)), strict=True):
                old[again] = new
        return setting, found[0], found[1]

    def chunks(self, starts: Array, stop: int) -> Iterator[tuple[int, Any, Array]]:
        """For each setting from its start: that setting, some values, and which failed."""
        pool = Threads(self.workers)
        waiting: collections.deque = collections.deque()
        ready = None
        try:
            for setting, start in enumerate(starts.tolist()):
                block = self._block(program := self.programs[setting])
                if program.code is not ready:
                    block.compile(program, 2)
                ready, unit = program.code, block.size * block.devices
                step = self.chunk or min(block.rows, unit * -(-stop // (4 * unit)))
                for first in range(start, stop, step):
                    task = setting, np.arange(first, min(first + step, stop))
                    waiting.append((*task, pool.submit(self._run, program, block, *task)))
                    # Hosts must reach their shared work in the same order.
                    if len(waiting) > 2 * (self.workers - 1):
                        yield self._mend(*waiting.popleft())
            while waiting:
                yield self._mend(*waiting.popleft())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _check_resumable(old: Any, runner: _Runner, keep: bool) -> None:
    key, over = jax.random.key_data(runner.programs.key), runner.programs.over
    is_same = (
        isinstance(old, Study) and np.all(old.key_words == key) and repr(old.over) == repr(over)
    )
    if is_same and (known := old.tally.first) is not None:
        found = side_by_side(old.tally.own_part(next(runner.chunks(np.zeros(1, int), 1))[1]), 1)[0]
        is_same = known.shape == found.shape and all(
            np.isclose(known, found, 1e-6, 0) | np.isnan(known)
        )
    if not is_same:
        raise ValueError("resume must be a study of the same key, function and settings.")
    if runner.replicates < old.replicates or (keep and old.tally.kept is None):
        raise ValueError("To resume, ask for no fewer replicates, and the same keep=.")


def study(
    key: Array,
    function: Callable[..., Any],
    replicates: int = 1000,
    over: Mapping[str, Any] | None = None,
    *,
    keep: bool = True,
    chunk: int | None = None,
    fallback: Callable[..., Any] | None = None,
    resume: Study | None = None,
    progress: bool = True,
) -> Study:
    """Compile `function(key, **setting)` and repeat it, on every core, device and host.

    A replicate fails if it returns NaN, or if a fit inside it is not `ok`; a returned dict can
    decide that for itself, with an entry "ok". Its key depends only on `key`, the position of its
    setting and its own number. Ctrl-C returns the chunks that have finished.

    Args:
        function: Pure JAX, returning numbers or booleans in any pytree.
        over: For each argument a list of values, to run in all combinations.
        keep: Whether to keep every value, or only running summaries, whose memory is fixed.
        chunk: How many replicates to run between updates. It changes no random number.
        fallback: A slower, safer function, for the replicates that fail.
        resume: An earlier study, interrupted or shorter, to go on from.
        progress: Whether a study that takes over two seconds shows a bar.

    >>> def error(key, n):
    ...     return (bj.Binomial(n, 0.5).sample(key) / n - 0.5) ** 2
    >>> bj.study(jax.random.key(0), error, 10_000, over={"n": [5, 25]}).mean.round(2)
    array([0.05, 0.01])
    """
    require_float64()
    key, grid, replicates = as_key(key), _grid(over), as_size(replicates, "replicates")
    settings = math.prod(map(len, grid.values()))
    if transforming(key):
        raise TypeError("study is a plain call. Under a transformation, use jax.vmap.")
    if replicates > MAX_REPLICATES or settings > MAX_SETTINGS:
        raise ValueError(
            f"study takes up to {MAX_REPLICATES:,} replicates of {MAX_SETTINGS:,} settings."
        )
    spares = None if fallback is None else _Programs(fallback, key, grid)
    chunk = None if chunk is None else as_size(chunk, "chunk")
    runner = _Runner(_Programs(function, key, grid), spares, replicates, chunk)
    size = sum(x.size for x in jax.tree.leaves(runner.shapes))
    if settings * size * (replicates if keep else 3) > MAX_STORED:
        raise ValueError(
            f"The results would be over {MAX_STORED:,} numbers. Pass keep=False, or return less."
        )
    tally = Tally(runner.shapes, settings) if resume is None else resume.tally
    if jax.process_count() > 1:
        _require_agreement(runner.programs[0], replicates, chunk, tally.done)
    if resume is not None:
        _check_resumable(resume, runner, keep)
    tally, shown = tally.resumed(replicates, keep), progress and jax.process_index() == 0
    with (
        progress_bar(
            shown, total=settings * replicates, initial=int(tally.done.sum()), delay=2
        ) as bar,
        contextlib.suppress(KeyboardInterrupt),
    ):
        for setting, values, failed in runner.chunks(tally.done, replicates):
            tally.add(setting, values, failed)
            bar.update(len(failed))
    ok = (tally.done == replicates).all() & ~tally.failures.any()
    return Study(ok, tally, grid, np.asarray(jax.random.key_data(key)), replicates)._warn()
