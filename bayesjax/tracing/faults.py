"""Faults that JAX passes over in silence: clamped indices, overflow, and NaN in a gradient."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from .inputs import Array, is_traced
from .program import Code, Program, Slot, run

_PRODUCTS = ("cumprod", "dot_general", "integer_pow", "mul", "pow", "reduce_prod", "square")


@functools.lru_cache(maxsize=256)
def _risky(code: Code) -> tuple[list[Any], list[Any]]:
    """The steps that index by constants without a check, and those that multiply integers."""
    unchecked, lookups, products = jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS, [], []
    for step in code.flat[1]:
        (eqn, inputs, outputs), name = step, step[0].primitive.name
        is_lookup = name == "dynamic_slice" or (
            name == "gather" and eqn.params["mode"] == unchecked
        )
        if is_lookup and not any(slot.varies for slot in inputs[1:]):
            lookups.append(step)
        elif name in _PRODUCTS and outputs[0].aval.dtype == np.int64 and not outputs[0].varies:
            products.append(step)
    return lookups, products


@jax.jit
def _extremes(program: Program) -> tuple[Array, Array]:
    """For each axis looked up, the least and greatest index and its length; the largest product."""
    (arguments, steps, _), (lookups, products) = program.code.flat, _risky(program.code)
    known, rows, sizes = (
        dict(zip(arguments[1:], program.constants, strict=True)),
        [],
        [jnp.zeros(())],
    )
    for step in steps:
        if not step[0].effects and not any(slot.varies for slot in step[1]):
            run(step, known)
    for eqn, (operand, *indices), _ in lookups:
        starts = [jnp.asarray(known.get(slot, slot.value), int) for slot in indices]
        axes: Any = range(len(starts))
        if eqn.primitive.name == "gather":
            axes = eqn.params["dimension_numbers"].start_index_map
            starts = list(jnp.moveaxis(starts[0], -1, 0))
        for axis, start in zip(axes, starts, strict=True):
            last = start.max(initial=-1) + eqn.params["slice_sizes"][axis] - 1
            rows.append([start.min(initial=0), last, operand.aval.shape[axis]])
    for eqn, inputs, _ in products:
        floats = [jnp.asarray(known.get(slot, slot.value), float) for slot in inputs]
        params = {k: None if k.endswith(("_type", "dtype")) else v for k, v in eqn.params.items()}
        sizes.append(jnp.abs(eqn.primitive.bind(*floats, **params)).max(initial=0))
    return jnp.array(rows, int).reshape(-1, 3), jnp.array(sizes).max()


def check_constants(program: Program) -> Program:
    """Refuse an index out of range and integers that overflow; if traced, make the results NaN.

    JAX clamps an index, so groups numbered from 1 would merge silently.
    """
    if not any(_risky(program.code)):
        return program
    ranges, largest = _extremes(program)
    if is_traced(ranges):
        holds = (
            (ranges[:, 0] >= 0).all() & (ranges[:, 1] < ranges[:, 2]).all() & (largest < 2.0**63)
        )
        return dataclasses.replace(program, valid=jnp.where(holds, 1.0, jnp.nan))
    for least, greatest, length in np.asarray(ranges):
        if least < 0 or greatest >= length:
            raise IndexError(
                f"The model looks up index {least - length if least < 0 else greatest} on an axis "
                f"of length {length}. Indices count from 0: check the group codes and the shapes "
                "of the parameters. If clamping is meant, write x.at[i].get(mode='clip')."
            )
    if float(largest) >= 2.0**63:
        raise OverflowError(
            f"The model multiplies integers up to {largest:.3g}, which overflows int64. Give those "
            "data as floats."
        )
    return program


class Singularity(NamedTuple):
    """An operation whose value is used but whose slope is not finite."""

    operation: str
    source: str  # the file and line
    operands: list[float]
    element: tuple[int, ...]
    constants: list[Array]  # those of the same shape that it depends on


def find_singularity(program: Program, point: Array) -> Singularity | None:
    """The first such operation at a point, by running the steps one by one with their slopes."""
    arguments, steps, _ = program.code.flat
    values: dict[Slot, Any] = dict(zip(arguments, [point, *program.constants], strict=True))
    slopes = {arguments[0]: np.cos(np.arange(len(point)))}
    origins = {slot: {slot} for slot in arguments[1:]}
    for step in steps:
        eqn, inputs, outputs = step
        origins |= dict.fromkeys(outputs, set().union(*(origins.get(x, ()) for x in inputs)))
        if any(step is other for other in program.code.one_way):
            return None
        if not (moving := [slot for slot in dict.fromkeys(inputs) if slot in slopes]):
            run(step, values)
            continue

        def apply(*moved: Array, step: Any = step, moving: Any = moving) -> list[Array]:
            run(step, changed := values | dict(zip(moving, moved, strict=True)))
            return [changed[slot] for slot in step[2]]

        results = jax.jvp(apply, [values[x] for x in moving], [slopes[x] for x in moving])
        for slot, value, slope in zip(outputs, *results, strict=True):
            values[slot] = value
            if slope.dtype == jax.dtypes.float0:
                continue
            if (finite := np.isfinite(slope)).all():
                slopes[slot] = slope
                continue
            index = tuple(map(int, np.unravel_index(finite.argmin(), finite.shape)))
            operands = [np.asarray(values.get(x, x.value)) for x in inputs]
            return Singularity(
                eqn.primitive.name,
                source_info_util.summarize(eqn.source_info),
                [
                    float(x[index] if x.ndim else x)
                    for x in operands
                    if x.shape in ((), finite.shape)
                ],
                index,
                [values[x] for x in origins[slot] if x.aval.shape == finite.shape],
            )
    return None
