"""What a study has found so far, and the running sums behind it."""

import abc
import copy
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
lazy import pandas

from ..inference.result import Result
from ..inference.summary import Table, labels_of, side_by_side
from ..models.binding import Layout
from ..tracing.inputs import Array, as_size
from .stored import FORMAT, restore

MAX_LISTED = 100_000


def replicate_key(key: Array, setting: Array, replicate: Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, setting), replicate)


class Tally:
    """For each setting, sums over its first `done` replicates; and their values, if kept."""

    def __init__(self, shapes: Any, settings: int) -> None:
        self.leaves, self.tree = jax.tree.flatten(shapes)
        self.done, self.failures = np.zeros((2, settings), int)
        # About a centre near the mean, so that the variance does not cancel.
        self.centre, self.sums, self.squares = np.zeros(
            (3, settings, sum(x.size for x in self.leaves))
        )
        self.listed: list[tuple[int, int]] = []
        self.kept: list[np.ndarray] | None = None
        self.first: Any = None
        self.format = FORMAT

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(restore(state))

    def resumed(self, replicates: int, keep: bool) -> Tally:
        """A copy with room for so many replicates."""
        new = copy.copy(self)
        for name in ["done", "failures", "centre", "sums", "squares", "listed"]:
            setattr(new, name, copy.copy(getattr(self, name)))
        flags = jax.ShapeDtypeStruct((), bool)
        shapes = [((len(self.done), replicates, *x.shape), x.dtype) for x in [*self.leaves, flags]]
        new.kept = (
            [np.full(shape, np.nan if kind.kind == "f" else 0, kind) for shape, kind in shapes]
            if keep
            else None
        )
        for room, old in zip(new.kept or (), self.kept or (), strict=False):
            room[:, : old.shape[1]] = old
        return new

    def own_part(self, values: Any) -> list[Any]:
        """The arrays that it counts. A study that an earlier release stored may lack some."""
        by_path = dict(jax.tree.leaves_with_path(values))
        own = jax.tree.leaves_with_path(jax.tree.unflatten(self.tree, self.leaves))
        return [by_path.get(path) for path, _ in own]

    def add(self, setting: int, values: Any, failed: np.ndarray) -> None:
        values = self.own_part(values)
        start, table = self.done[setting], side_by_side(values, len(failed))
        self.first = table[0].copy() if self.first is None else self.first
        table = table[~failed] if failed.any() else table
        if start == self.failures[setting] and len(table):
            self.centre[setting] = np.nan_to_num(table[0], posinf=0.0, neginf=0.0)
        table = table - self.centre[setting]
        self.sums[setting] += np.einsum("ij->j", table)
        self.squares[setting] += np.einsum("ij,ij->j", table, table)
        for room, found in zip(self.kept or (), [*jax.tree.leaves(values), failed], strict=False):
            room[setting, start : start + len(failed)] = found
        places = np.flatnonzero(failed)[: MAX_LISTED - len(self.listed)]
        self.listed += [(setting, int(start + place)) for place in places]
        self.failures[setting] += failed.sum()
        self.done[setting] += len(failed)


class Tabled(Result):
    """The result of a plain call, which prints as its `summary`."""

    @abc.abstractmethod
    def summary(self) -> Table: ...

    @property
    def problems(self) -> list[str]:
        return [] if self.ok else self._problems()

    def to_pandas(self) -> Any:
        return self.summary().to_pandas()

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


class Study(Tabled):
    """The replicates of a function. Arrays have an axis for each name in `over`, in its order.

    Attributes:
        values: What the function returned, with the replicates on the axis after those.
        mean: Over the replicates that did not fail; `mcse` is its standard error.
        sd: The same replicates' standard deviation.
        failures: How many failed. `failed` marks them, and `rerun` repeats one by itself.
        done: How many have run. The study is `ok` if all have, and none failed.
    """

    tally: Tally
    over: dict[str, list[Any]]
    key_words: Array
    replicates: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.over.values()))

    def _on_grid(self, array: np.ndarray) -> Array:
        return array.reshape(self.shape + array.shape[1:])[()]

    def _as_returned(self, table: np.ndarray) -> Any:
        shapes = tuple(x.shape for x in self.tally.leaves)
        parts = Layout(tuple(map(str, range(len(shapes)))), shapes).split(table).values()
        return jax.tree.unflatten(self.tally.tree, map(self._on_grid, parts))

    def _moments(self) -> dict[str, np.ndarray]:
        tally, count = self.tally, (self.tally.done - self.tally.failures)[:, None]
        with np.errstate(all="ignore"):
            var = np.maximum(tally.squares - tally.sums**2 / count, 0) / (count - 1)
            return {
                "mean": tally.centre + tally.sums / count,
                "mcse": (var / count) ** 0.5,
                "sd": var**0.5,
            }

    def _kept(self) -> list[Array]:
        if self.tally.kept is None:
            raise ValueError("This study kept only running summaries, as keep=False asked.")
        return [self._on_grid(x[:, : self.tally.done.max()]) for x in self.tally.kept]

    values = property(lambda self: jax.tree.unflatten(self.tally.tree, self._kept()[:-1]))
    failed = property(lambda self: self._kept()[-1])
    mean = property(lambda self: self._as_returned(self._moments()["mean"]))
    mcse = property(lambda self: self._as_returned(self._moments()["mcse"]))
    sd = property(lambda self: self._as_returned(self._moments()["sd"]))
    failures = property(lambda self: self._on_grid(self.tally.failures))
    done = property(lambda self: self._on_grid(self.tally.done))

    def _setting(self, index: int) -> dict[str, Any]:
        places = zip(self.over.items(), np.unravel_index(index, self.shape), strict=True)
        return {name: values[i] for (name, values), i in places}

    def rerun(self, function: Callable[..., Any], failure: int = 0) -> Any:
        """A failed replicate as a plain call with its own key, so that it can say what is wrong."""
        if as_size(failure, "failure", 0) >= len(self.tally.listed):
            raise IndexError(f"The study lists {len(self.tally.listed)} failures.")
        setting, replicate = self.tally.listed[failure]
        key = replicate_key(jax.random.wrap_key_data(self.key_words), setting, replicate)
        return function(key, **self._setting(setting))

    def to_pandas(self, replicates: bool = False) -> Any:
        """A row for each setting and quantity, or with `replicates` for each replicate."""
        settings, labels = len(self.tally.done), labels_of(self.mean, len(self.shape))
        if replicates:
            count = self.failed.shape[-1]
            found = dict(zip(labels, side_by_side(self.values, settings * count).T, strict=True))
            found = {"replicate": np.tile(np.arange(count), settings), **found}
            found["failed"] = self.failed.ravel()
        else:
            count, found = len(labels), {"quantity": np.tile(labels, settings)}
            found |= {name: x.ravel() for name, x in self._moments().items()}
            found |= {x: np.repeat(getattr(self.tally, x), count) for x in ["done", "failures"]}
        grid = pandas.DataFrame([self._setting(i) for i in range(settings)], range(settings))
        frame = pandas.concat(
            [grid.loc[grid.index.repeat(count)].reset_index(drop=True), pandas.DataFrame(found)],
            axis=1,
        )
        has_run = np.arange(count) < self.tally.done[:, None]
        return frame[has_run.ravel()].reset_index(drop=True) if replicates else frame

    def summary(self) -> Table:
        names = labels_of(self.mean, len(self.shape))
        settings = (self._setting(i).items() for i in range(len(self.tally.done)))
        labels = [
            ", ".join([*(f"{k}={v}" for k, v in x), name]) for x in settings for name in names
        ]
        columns = {name: x.ravel() for name, x in self._moments().items()}
        columns["failures"] = np.repeat(self.tally.failures, len(names))
        return Table(
            f"Study, {self.replicates:,} replicates: {self._status()}",
            labels,
            columns,
            self.problems,
        )

    def _problems(self) -> list[str]:
        done, failures = self.tally.done.sum(), self.tally.failures.sum()
        wanted = self.replicates * len(self.tally.done)
        stopped = f"The study stopped at {done:,} of {wanted:,} replicates. Pass it as resume=."
        failed = (
            f"{failures:,} of {done:,} replicates failed, and the means leave them out. "
            "Call .rerun(function) to see why."
        )
        return [stopped] * bool(done < wanted) + [failed] * bool(failures)
