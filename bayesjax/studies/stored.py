"""Opening a pickled study whose function returned results, as an earlier release stored them.

A pickle has the tree structure of the returned values, with the fields of each class by position.
A field that a class has gained since format 1 is listed here, with the value that stands for it.
"""

import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

FORMAT = 2

# The modules that a pickle may name and that have moved: the old folder, the new one, their names.
_MOVED = [
    ("models", "regression", "glm"),
    ("decisions", "inference", "prediction"),
    ("distributions", "distributions.families", "categorical compound counts gamma"),
    ("distributions", "distributions.families", "multivariate positive real unit"),
    ("latent", "regression.mixed", "extended factors fit marginal"),
    ("latent", "regression.series", "chains hidden series smoothed"),
]
sys.modules["bayesjax.latent.simulation"] = importlib.import_module("bayesjax.inference.bootstrap")
for old, new, names in _MOVED:
    for name in names.split():
        sys.modules[f"bayesjax.{old}.{name}"] = importlib.import_module(f"bayesjax.{new}.{name}")


@dataclasses.dataclass(frozen=True)
class StoredLeaf:
    """An array of the stored tree, by its position there."""

    position: int
    shape: tuple[int, ...]


def _constant(**fields: Any) -> dict[str, Callable[[Any], Any]]:
    return {name: lambda _, value=value: value for name, value in fields.items()}  # type: ignore[misc]


_UNKNOWN = np.float64(np.nan)
# By class, each field that it has gained, as a function of the fields that it had.
_ADDED: Mapping[str, Mapping[str, Callable[[Any], Any]]] = frozendict(
    Posterior=_constant(is_discrete=None, notes=(), integration_error=None),
    Fit=_constant(log_likelihood=None, fingerprint=None, uncertainty=None, notes=(), method="")
    | _constant(is_discrete=None, integration_error=None, design=None, nodes=None)
    | _constant(latent_names=(), flat_names=()),
    MixedFit=_constant(response=None),
    Search={"rough": lambda old: np.zeros(old["suspects"].shape, bool)},
    LaplaceDiagnostics={"coverage": lambda _: _UNKNOWN, "modes": lambda _: np.int64(1)},
    Smoothed={
        "trials": lambda old: _UNKNOWN if old["family"].name == "binomial" else None,
        "offset": lambda _: _UNKNOWN,
    },
    Loo={
        "refitted": lambda old: np.zeros(old["pointwise"].shape, bool),
        "counts": lambda old: np.ones(old["pointwise"].shape),
        "order": lambda _: np.uint64(0),
        "is_discrete": lambda _: None,
    },
)


def _rebuild(tree: Any, leaves: Iterator[StoredLeaf], is_current: bool) -> Any:
    if (node := tree.node_data()) is None:
        return next(leaves)
    children = [_rebuild(child, leaves, is_current) for child in tree.children()]
    if not issubclass(kind := node[0], eqx.Module):
        slots = [jax.tree.structure(0)] * len(children)
        level = tree.from_node_data_and_children(jax.tree_util.default_registry, node, slots)
        return level.unflatten(children)
    bases = () if is_current else kind.__mro__
    added = {name: x for base in bases for name, x in _ADDED.get(base.__name__, {}).items()}
    # Equinox puts a marker of its own before the static fields.
    stored = {False: iter(children), True: iter(node[1][1:])}
    values = {
        field.name: next(stored[field.metadata.get("static", False)])
        for field in dataclasses.fields(kind)
        if field.name not in added
    }
    module = object.__new__(kind)
    vars(module).update(values, **{name: fill(values) for name, fill in added.items()})
    return module


def restore(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a pickled `Tally` in the current format."""
    is_current, shapes = state.get("format") == FORMAT, state["leaves"]
    marks = (StoredLeaf(position, x.shape) for position, x in enumerate(shapes))
    leaves, tree = jax.tree.flatten(_rebuild(state["tree"], marks, is_current))
    ends = np.cumsum([0, *(x.size for x in shapes)])

    def columns(table: np.ndarray, fill: float | None) -> np.ndarray:
        """A table with columns for the new leaves: `fill`, or else their constant values."""
        parts = [
            table[..., ends[x.position] : ends[x.position + 1]]
            if isinstance(x, StoredLeaf)
            else np.full((*table.shape[:-1], x.size), np.ravel(x) if fill is None else fill)
            for x in leaves
        ]
        return np.concatenate(parts, -1, dtype=float)

    def values(leaf: Any) -> np.ndarray:
        if isinstance(leaf, StoredLeaf):
            return state["kept"][leaf.position]
        return np.broadcast_to(leaf, state["kept"][-1].shape + leaf.shape).copy()

    return state | {
        "format": FORMAT,
        "tree": tree,
        "leaves": [
            shapes[x.position]
            if isinstance(x, StoredLeaf)
            else jax.ShapeDtypeStruct(x.shape, x.dtype)
            for x in leaves
        ],
        "centre": columns(state["centre"], None),
        "sums": columns(state["sums"], 0.0),
        "squares": columns(state["squares"], 0.0),
        "first": None if state["first"] is None else columns(state["first"], np.nan),
        "kept": state["kept"] and [*map(values, leaves), state["kept"][-1]],
    }
