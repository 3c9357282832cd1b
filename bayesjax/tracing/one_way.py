"""Derivatives of any order and mode for code that JAX differentiates one way only.

A `custom_vjp`, as in `odeint` and Diffrax, has no forward mode, and a `while_loop` no reverse mode.
Such a function is given its whole Jacobian, by whichever mode exists, as a rule that serves both.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from .inputs import Array
from .jaxprs import bind, pull_back, split, within

# A search tries rates at which an adaptive solver would never return. Such a point gets NaN.
MAX_ITERATIONS = 10_000
_TRANSPARENT = ("checkpoint", "closed_call", "cond", "jit", "remat2", "scan")
_CALLS = ("checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2")

type Function = Callable[..., Any]


def _has(eqn: Any, name: str, enters: Callable[[Any], bool] = lambda _: True) -> bool:
    return any(x.primitive.name == name for x in within(eqn, enters))


def is_equinox_check(eqn: Any) -> bool:
    """Whether it is an `error_if`, by which Diffrax raises when a solve fails."""
    return eqn.params.get("name") == "branched_error_if_impl"


def is_solver(eqn: Any) -> bool:
    return _has(eqn, "custom_vjp_call") and _has(eqn, "while")


def is_one_way(eqn: Any) -> bool:
    if _has(eqn, "custom_vjp_call"):
        return True
    if not _has(eqn, "while", lambda x: x.primitive.name in _TRANSPARENT):
        return False
    try:  # a loop does no harm if no derivative flows through it
        jax.make_jaxpr(functools.partial(pull_back, eqn))(*(var.aval for var in eqn.invars))
    except ValueError:
        return True
    return False


def _undefined(value: Array, where: Array = True) -> Array:
    return jnp.where(where, jnp.nan, value) if jnp.issubdtype(value.dtype, jnp.floating) else value


def _bounded_while(eqn: Any, operands: list[Array], limit: float) -> list[Array]:
    first, params = eqn.params["cond_nconsts"], eqn.params
    second = first + params["body_nconsts"]

    def is_wanted(carry: list[Array]) -> Array:
        return _evaluate(params["cond_jaxpr"], [*operands[:first], *carry], limit)[0]

    def step(state: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
        count, wanted, old = state
        carry = _evaluate(params["body_jaxpr"], [*operands[first:second], *old], limit)
        if jnp.ndim(wanted):  # a loop under `vmap`, whose elements end at different times
            pairs = zip(carry, old, strict=True)
            carry = [
                jnp.where(wanted[..., *[None] * (x.ndim - wanted.ndim)], x, y) for x, y in pairs
            ]
        return count + 1, is_wanted(carry), carry

    start = 0, is_wanted(operands[second:]), operands[second:]
    count, _, carry = lax.while_loop(lambda s: jnp.any(s[1]) & (s[0] < limit), step, start)
    return [_undefined(x, count >= limit) for x in carry]


def _evaluate(closed: Any, args: Sequence[Array], limit: float, in_check: bool = False) -> list:
    """Run a jaxpr, with NaN where a loop exceeds `limit` or where Equinox would raise an error."""
    jaxpr, consts = split(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(var: Any) -> Array:
        return var.val if isinstance(var, core.Literal) else values[var]

    def retrace(inner: Any) -> Any:
        evaluate = functools.partial(_evaluate, inner, limit=limit, in_check=in_check)
        return jax.make_jaxpr(lambda *x: evaluate(x))(*(v.aval for v in split(inner)[0].invars))

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(map(read, eqn.invars))
        if name == "while":
            results = _bounded_while(eqn, operands, limit)
        elif name in _CALLS:
            inner = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            is_check = in_check or is_equinox_check(eqn)
            results = _evaluate(inner, operands, limit, is_check)
        elif name == "scan":
            params = eqn.params | {"jaxpr": retrace(eqn.params["jaxpr"])}
            results = bind(eqn.replace(params=params), operands)
        elif name == "cond":
            params = eqn.params | {"branches": tuple(map(retrace, eqn.params["branches"]))}
            results = bind(eqn.replace(params=params), operands)
        elif in_check and name == "pure_callback":
            results = [_undefined(jnp.zeros(x.aval.shape, x.aval.dtype)) for x in eqn.outvars]
        elif in_check and name == "unvmap_any":  # a failure stays in its own batch element
            results = [jnp.any(operands[0])]
        else:
            results = bind(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _by_differences(function: Function, argnums: tuple[int, ...]) -> Function:
    """Central differences, for the Hessian of a solver that has only a first derivative."""

    def block(args: tuple[Array, ...], k: int) -> Any:
        x = jnp.ravel(args[k])
        steps = 1e-6 * (jnp.abs(x) + 0.01)

        def moved(index: Array) -> Any:
            entry, sign = index // 2, 1 - 2 * (index % 2)
            changed = x.at[entry].add(sign * steps[entry]).reshape(jnp.shape(args[k]))
            return function(*args[:k], changed, *args[k + 1 :])

        def slopes(ends: Array) -> Array:
            change = jnp.moveaxis(ends[::2] - ends[1::2], 0, -1)
            return (change / jnp.broadcast_to(2 * steps, change.shape)).reshape(
                ends.shape[1:] + jnp.shape(args[k])
            )

        return jax.tree.map(slopes, lax.map(moved, jnp.arange(2 * x.size)))

    return lambda *args: jax.tree.map(lambda *blocks: blocks, *(block(args, k) for k in argnums))


def _jacobian(function: Function, argnums: tuple[int, ...], args: Any, order: int) -> Function:
    errors = []
    for mode in (jax.jacrev, jax.jacfwd):
        try:
            jacobian = jax.jit(mode(function, argnums))
            # Forward mode through a `custom_vjp` fails only when it is lowered.
            jacobian.lower(*(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in args))
            return jacobian
        except (TypeError, ValueError, NotImplementedError, RuntimeError) as error:
            errors.append(error)
    if order == 1:
        raise errors[0]
    return _by_differences(function, argnums)


def _with_jacobian(function: Function, limit: float, order: int = 1) -> Function:
    """`function` of arrays, with a rule for each further derivative."""

    @jax.custom_jvp
    def wrapped(*args: Array) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(closed, args, limit))

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        moving = tuple(i for i, x in enumerate(tangents) if type(x) is not SymbolicZero)
        jacobian = _with_jacobian(_jacobian(function, moving, primals, order), limit, order + 1)

        def change(_: Array, blocks: tuple[Array, ...]) -> Array:
            pairs = zip(blocks, (tangents[i] for i in moving), strict=True)
            return sum(jnp.tensordot(block, x, jnp.ndim(x)) for block, x in pairs)

        value = wrapped(*primals)
        return value, jax.tree.map(change, value, jacobian(*primals))

    return wrapped


def both_ways(function: Function, has_solver: bool) -> Function:
    """A function of arrays that any mode can differentiate. A solver's loops are bounded too."""
    return _with_jacobian(function, MAX_ITERATIONS if has_solver else jnp.inf)
