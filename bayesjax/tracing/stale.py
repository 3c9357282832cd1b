"""Tracing that sees a changed global inside the body of a loop.

JAX caches the trace of a `scan`, `while_loop`, `cond` or `checkpoint` on the identity of its body.
A body that is defined once would keep the first value of every global that it reads. So a
program with such a body is traced under a context that names all that the user's functions can
reach. JAX keeps the traces of each context, which is why an unchanged state has to reuse its own.
"""

import functools
import hashlib
import pickle
import sys
import sysconfig
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from .jaxprs import equations

_CACHED_BODIES = frozenset(["cond", "custom_linear_solve", "checkpoint", "remat2", "scan", "while"])
_state = jax.make_user_context(None)


@functools.cache
def _is_library(module: str | None) -> bool:
    """Whether a module is ours or installed, so that its globals count as constant."""
    if (module or "").partition(".")[0] in {"bayesjax", *sys.stdlib_module_names} - {"__main__"}:
        return True
    folders = tuple(map(sysconfig.get_path, ["purelib", "platlib"]))
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module != "__main__" and (path.startswith(folders) or "-packages" in path)


def _names(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that some code mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, types.CodeType) else ()


def _read(namespace: dict[str, Any], names: Sequence[str], depth: int = 2) -> list[Any]:
    """The values of the names, with those in any module of the user's that is among them."""
    values = [namespace[name] for name in names if name in namespace]
    own = [x for x in values if isinstance(x, types.ModuleType) and not _is_library(x.__name__)]
    return values + [_read(vars(module), names, depth - 1) for module in own if depth]


class _Reach(pickle.Pickler):
    """Pickles functions as the values that they can read, into a hash. Nothing is ever loaded."""

    def __init__(self) -> None:
        self.hash, self.has_user_code = hashlib.blake2b(), False
        super().__init__(types.SimpleNamespace(write=self.hash.update))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return str, (value.__name__,)
        if isinstance(value, type) and not _is_library(value.__module__):
            own = {k: v for k, v in vars(value).items() if k == "__call__" or k[:2] != "__"}
            members = [getattr(x, "fget", getattr(x, "__func__", x)) for x in own.values()]
            kept = [
                x for x in members if type(x).__name__ not in ("_abc_data", "member_descriptor")
            ]
            return _Reach._part, (value.__qualname__,), [kept, value.__bases__]
        if isinstance(value, types.MethodType):
            return _Reach._part, (), [value.__func__, value.__self__]
        if isinstance(value, jax.stages.Wrapped) and hasattr(value, "__wrapped__"):
            return _Reach._part, (), [value.__wrapped__]
        if not isinstance(value, types.FunctionType) or value is _Reach._part:
            return NotImplemented
        reached = [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_library(value.__globals__.get("__name__")):  # perhaps a wrapper of the user's
            reached = [x for x in reached if isinstance(x, types.FunctionType)]
        else:
            self.has_user_code, names = True, sorted(set(_names(value.__code__)))
            reached += [hash(value.__code__), value.__defaults__, value.__kwdefaults__, vars(value)]
            reached += _read(value.__globals__, names)
        return _Reach._part, (value.__qualname__,), [reached]

    @staticmethod
    def _part(*_: Any) -> None:
        """What the pickle would call to rebuild a function or a class."""


def _reachable(written: Any) -> Hashable:
    """A value that changes with all that the user's functions can read; None without any."""
    reach = _Reach()
    try:
        reach.dump(written)
    except Exception:  # what cannot be compared counts as changed
        return object()
    return reach.hash.digest() if reach.has_user_code else None


def trace_afresh(
    function: Callable[..., Any], args: Sequence[Any], written: Any
) -> tuple[Any, Any]:
    """The jaxpr and the shapes of a function that calls the user's functions in `written`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    # The methods of our distributions read no globals.
    steps = equations(closed, lambda eqn: eqn.params.get("name") != "_compiled")
    if not any(eqn.primitive.name in _CACHED_BODIES for eqn in steps):
        return closed, shapes
    if (state := _reachable(written)) is None:
        return closed, shapes
    with _state(state):
        return jax.make_jaxpr(function, return_shape=True)(*args)
