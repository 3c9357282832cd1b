"""Reading JAX's traced programs, and comparing them by what they compute."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_digests: dict[bool, Any] = {rules: weakref.WeakKeyDictionary() for rules in (False, True)}


class Digest:
    """A long tuple that computes its hash once."""

    def __init__(self, parts: tuple[Hashable, ...]) -> None:
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Digest) and self.parts == other.parts)


def split(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def is_lifted(eqn: Any, position: int) -> bool:
    """Whether an operand is a literal that becomes an argument. Exponents stay, for speed."""
    exponent = eqn.primitive.name == "pow" and position == 1
    return isinstance(eqn.invars[position], core.Literal) and not exponent


def _describe(value: Any, rules: bool) -> Hashable:
    """A parameter of an operation, as something that compares by content."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        if value not in (known := _digests[rules]):
            known[value] = digest(value, lifted=False, rules=rules)
        return known[value]
    if isinstance(value, tuple | list):
        return tuple(_describe(item, rules) for item in value)
    if isinstance(value, np.ndarray | jax.Array) or not isinstance(value, Hashable):
        numeric = hasattr(value, "dtype") and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        # What cannot be compared equals nothing, which costs a compilation and is never stale.
        return (value.shape, np.asarray(value).tobytes()) if numeric else object()
    return value


def pull_back(eqn: Any, *inputs: Any) -> Any:
    """An operation's reverse derivative, in all its inputs but the constants of a custom rule."""
    fixed = eqn.params["num_consts"] if eqn.primitive.name in _CUSTOM_RULES else 0
    outputs, vjp = jax.vjp(lambda x: bind(eqn, [*inputs[:fixed], *x]), inputs[fixed:])
    return vjp(outputs)


def _describe_rule(eqn: Any) -> Hashable:
    """A custom derivative by what it computes, since its function object is new in each trace."""
    try:
        derivative = jax.make_jaxpr(functools.partial(pull_back, eqn))(
            *(x.aval for x in eqn.invars)
        )
    except Exception as error:  # a rule may refuse some of its inputs
        return type(error).__name__
    return _describe(derivative, rules=False)


def digest(closed: Any, *, lifted: bool, rules: bool) -> Digest:
    jaxpr, consts = split(closed)
    number = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    parts: list[Hashable] = [tuple(var.aval for var in number)]
    parts += [] if lifted else [_describe(list(consts), rules)]

    def atom(var: Any, is_argument: bool = False) -> Hashable:
        if not isinstance(var, core.Literal):
            return number[var]
        return var.aval, None if is_argument else np.asarray(var.val).tobytes()

    for eqn in jaxpr.eqns:
        parts.append(eqn.primitive)
        parts += [atom(var, lifted and is_lifted(eqn, i)) for i, var in enumerate(eqn.invars)]
        if eqn.primitive.name in _CUSTOM_RULES:
            parts += [_describe(eqn.params["call_jaxpr"], False), rules and _describe_rule(eqn)]
        else:
            parts += [(key, _describe(value, rules)) for key, value in eqn.params.items()]
        for var in eqn.outvars:
            number[var] = len(number)
    return Digest((*parts, *map(atom, jaxpr.outvars)))


def equations(jaxpr: Any, enters: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """Every operation of a jaxpr, and those nested in the ones that it `enters`."""
    for eqn in split(jaxpr)[0].eqns:
        yield from within(eqn, enters)


def within(eqn: Any, enters: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """An operation, and those nested in it."""
    yield eqn
    for inner in core.jaxprs_in_params(eqn.params) if enters(eqn) else ():
        yield from equations(inner, enters)


def operations(eqn: Any) -> int:
    """Roughly how many numbers an operation touches. A loop of unknown length counts 100 times."""
    inner = [x for jaxpr in core.jaxprs_in_params(eqn.params) for x in split(jaxpr)[0].eqns]
    if not inner:
        return max((getattr(var.aval, "size", 1) for var in [*eqn.invars, *eqn.outvars]), default=1)
    repeats = {"scan": eqn.params.get("length"), "while": 100}.get(eqn.primitive.name, 1)
    return repeats * sum(map(operations, inner))
