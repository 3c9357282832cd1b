"""The one way in which a result reports failure."""

import abc
import contextlib
import contextvars
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from ..numerics.estimate import Estimate as Estimate  # stored pickles look for it here
from ..tracing.inputs import Array, is_traced

MAX_INTEGRATION_ERROR = 0.5
_OURS = ("bayesjax", "equinox")  # Equinox wraps the methods


class InferenceWarning(UserWarning):
    """A result failed its checks. The message gives the cause and the cure."""


_watch: contextvars.ContextVar[Any] = contextvars.ContextVar("watch", default=None)


@contextlib.contextmanager
def watching() -> Iterator[list[Array]]:
    """Collect the `ok` of each result made in this context, outside any further transformation."""
    flags: list[Array] = []
    token = _watch.set((get_opaque_trace_state(), flags))
    try:
        yield flags
    finally:
        _watch.reset(token)


class Result(eqx.Module):
    """An approximate answer. `ok` says whether it passed its checks, and `problems` why not."""

    ok: Array

    @abc.abstractmethod
    def _problems(self) -> list[str]: ...

    def _causes(self) -> list[str]:
        """The `_problems`, unless an integral that the model hides is to blame."""
        error = getattr(self, "integration_error", None)
        if error is None or not error >= MAX_INTEGRATION_ERROR:
            return self._problems()
        return [
            f"The integral over the latent values is too rough: its error may move an estimate by "
            f"{error:.2g} standard errors. Raise nodes, if they fall into small blocks, or give "
            "the whole model to bj.infer."
        ]

    @property
    def problems(self) -> list[str]:
        """Each failed check in words, with its cure. For a batch, those of the first failure."""
        ok = np.asarray(self.ok)
        if ok.all():
            return []
        index = np.unravel_index(np.argmin(ok), ok.shape)
        found = jax.tree.map(lambda leaf: np.asarray(leaf)[index], self)._causes()
        batch = f"{np.sum(~ok)} of {ok.size} failed, first at index {', '.join(map(str, index))}."
        return [batch] * bool(index) + found

    def _warn(self) -> Self:
        if (watch := _watch.get()) and watch[0] == get_opaque_trace_state():
            watch[1].append(self.ok)
        if not is_traced(self.ok) and (problems := self.problems):
            frame, level = sys._getframe(), 1
            while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _OURS:
                frame, level = frame.f_back, level + 1
            warnings.warn(" ".join(problems), InferenceWarning, stacklevel=level)
        return self

    def _each(self, method: Callable[[Self], Any]) -> Any:
        """Apply a method for one result across the axes that `vmap` has put in front."""
        for _ in range(np.ndim(self.ok)):
            method = jax.vmap(method)
        return method(self)

    def _status(self) -> str:
        if is_traced(self.ok):
            return "traced"
        if np.ndim(self.ok):
            return f"batch of shape {self.ok.shape}, {np.sum(np.asarray(self.ok))} ok"
        return "ok" if self.ok else "NOT ok"
