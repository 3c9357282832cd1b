"""A user's function, traced afresh and split into hashable code and the numbers that it uses.

Passing a function to `jit` as a static argument caches on its identity: a changed global gives a
stale answer, and a re-created lambda compiles again. A `Program` caches on what the function does.
"""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .inputs import Array, is_traced

_JAXPRS = (core.Jaxpr, core.ClosedJaxpr)
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
# Free inside a fused loop, and a waste of memory traffic if stored.
_VIEWS = ("broadcast_in_dim", "iota", "reshape", "squeeze")
_COSTLY = ("lgamma", "custom_jvp_call")
_digests: dict[bool, Any] = {rules: weakref.WeakKeyDictionary() for rules in (False, True)}


class _Digest:
    """A long tuple that computes its hash once."""

    def __init__(self, parts: tuple[Hashable, ...]) -> None:
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Digest) and self.parts == other.parts)


def _split(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def _bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def _is_lifted(eqn: Any, position: int) -> bool:
    """Whether an operand is a literal that becomes an argument. Exponents stay, for speed."""
    exponent = eqn.primitive.name == "pow" and position == 1
    return isinstance(eqn.invars[position], core.Literal) and not exponent


def _describe(value: Any, rules: bool) -> Hashable:
    """A parameter of an operation, as something that compares by content."""
    if isinstance(value, _JAXPRS):
        if value not in (known := _digests[rules]):
            known[value] = _digest(value, lifted=False, rules=rules)
        return known[value]
    if isinstance(value, tuple | list):
        return tuple(_describe(item, rules) for item in value)
    if isinstance(value, np.ndarray | jax.Array) or not isinstance(value, Hashable):
        numeric = hasattr(value, "dtype") and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        # What cannot be compared equals nothing, which costs a compilation and is never stale.
        return (value.shape, np.asarray(value).tobytes()) if numeric else object()
    return value


def _describe_rule(eqn: Any) -> Hashable:
    """A custom derivative by what it computes, since its function object is new in each trace."""

    def pull_back(*inputs: Any) -> Any:
        outputs, vjp = jax.vjp(lambda x: _bind(eqn, [*inputs[:fixed], *x]), inputs[fixed:])
        return vjp(outputs)

    fixed = eqn.params["num_consts"]
    derivative = jax.make_jaxpr(pull_back)(*(var.aval for var in eqn.invars))
    return _describe(derivative, rules=False)


def _digest(closed: Any, *, lifted: bool, rules: bool) -> _Digest:
    jaxpr, consts = _split(closed)
    number = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    parts: list[Hashable] = [tuple(var.aval for var in number)]
    parts += [] if lifted else [_describe(list(consts), rules)]

    def atom(var: Any, is_argument: bool = False) -> Hashable:
        if not isinstance(var, core.Literal):
            return number[var]
        return var.aval, None if is_argument else np.asarray(var.val).tobytes()

    for eqn in jaxpr.eqns:
        parts.append(eqn.primitive)
        parts += [atom(var, lifted and _is_lifted(eqn, i)) for i, var in enumerate(eqn.invars)]
        if eqn.primitive.name in _CUSTOM_RULES:
            parts += [_describe(eqn.params["call_jaxpr"], rules), rules and _describe_rule(eqn)]
        else:
            parts += [(key, _describe(value, rules)) for key, value in eqn.params.items()]
        for var in eqn.outvars:
            number[var] = len(number)
    return _Digest((*parts, *map(atom, jaxpr.outvars)))


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a jaxpr, nested ones included."""
    for eqn in _split(jaxpr)[0].eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


class _Slot:
    """A value in a flattened jaxpr."""

    def __init__(self, aval: Any, value: Any = None, varies: bool = False) -> None:
        self.aval, self.value, self.varies = aval, value, varies


def _run(step: Any, values: dict[_Slot, Any]) -> None:
    eqn, inputs, outputs = step
    operands = [values.get(slot, slot.value) for slot in inputs]
    values.update(zip(outputs, _bind(eqn, operands), strict=True))


class Code(_Digest):
    """The operations of a traced function, with calls inlined. Equal code computes the same."""

    def __init__(self, closed: Any, shapes: Any, rules: bool) -> None:
        self.shapes, self.tree = shapes, jax.tree.structure(shapes)
        super().__init__((_digest(closed, lifted=True, rules=rules), self.tree, rules))
        jaxpr, _ = _split(closed)
        # The jaxpr's parts, and not itself, so that a cached program keeps no data alive.
        self._source = jaxpr.constvars, jaxpr.invars, jaxpr.eqns, jaxpr.outvars
        self.size: int = jaxpr.invars[0].aval.size

    @cached_property
    def flat(self) -> tuple[list[_Slot], list[Any], list[_Slot]]:
        """The slots of the point and the constants; the steps; the slots of the results."""
        constvars, invars, eqns, outvars = self._source
        arguments = [_Slot(invars[0].aval, varies=True), *(_Slot(var.aval) for var in constvars)]
        steps = []

        def inline(eqns: Any, slots: dict[Any, _Slot], outvars: Any, top: bool) -> list[_Slot]:
            def read(var: Any, is_argument: bool = False) -> _Slot:
                if is_argument:
                    arguments.append(_Slot(var.aval))
                    return arguments[-1]
                return _Slot(var.aval, var.val) if isinstance(var, core.Literal) else slots[var]

            for eqn in eqns:
                inputs = [read(var, top and _is_lifted(eqn, i)) for i, var in enumerate(eqn.invars)]
                if eqn.primitive.name == "jit":
                    inner, consts = _split(eqn.params["jaxpr"])
                    known = [_Slot(v.aval, c) for v, c in zip(inner.constvars, consts, strict=True)]
                    scope = zip([*inner.constvars, *inner.invars], known + inputs, strict=True)
                    outputs = inline(inner.eqns, dict(scope), inner.outvars, top=False)
                else:
                    varies = any(slot.varies for slot in inputs)
                    outputs = [_Slot(var.aval, varies=varies) for var in eqn.outvars]
                    steps.append((eqn, inputs, outputs))
                slots.update(zip(eqn.outvars, outputs, strict=True))
            return [read(var) for var in outvars]

        scope = dict(zip([*invars, *constvars], arguments, strict=True))
        return arguments, steps, inline(eqns, scope, outvars, top=True)

    @cached_property
    def varies(self) -> Any:
        """For each result, whether it depends on the point."""
        return jax.tree.unflatten(self.tree, [slot.varies for slot in self.flat[2]])

    @cached_property
    def outer_lengths(self) -> set[int]:
        """Each n for which an n × 1 and a 1 × n array meet, one varying and the other not."""
        lengths = set()
        for eqn, inputs, _ in self.flat[1]:
            if eqn.primitive.name in ("add", "sub", "mul", "div"):
                a, b = inputs
                crossed = len(a.aval.shape) == 2 and a.aval.shape == b.aval.shape[::-1]
                if crossed and 1 in a.aval.shape and a.varies != b.varies:
                    lengths.add(max(a.aval.shape))
        return lengths

    @cached_property
    def lookups(self) -> list[Any]:
        """The steps that index by constants, and would clamp one that is out of range."""
        unchecked = jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
        return [
            (eqn, inputs)
            for eqn, inputs, _ in self.flat[1]
            if eqn.primitive.name == "dynamic_slice"
            or (eqn.primitive.name == "gather" and eqn.params["mode"] == unchecked)
            if not any(slot.varies for slot in inputs[1:])
        ]

    def _largest(self, varying: bool) -> int:
        steps = [(inputs, outputs) for _, inputs, outputs in self.flat[1]]
        slots = [x for ins, outs in steps if any(y.varies for y in outs) for x in ins + outs]
        sizes = [math.prod(slot.aval.shape) for slot in slots if slot.varies or not varying]
        return max([self.size, *sizes])

    @cached_property
    def width(self) -> int:
        """The size of the largest array that each further point needs for itself."""
        return self._largest(varying=True)

    @cached_property
    def deep_width(self) -> int:
        """`width`, with the arrays inside loops too."""
        steps = (eqn for eqn, _, outputs in self.flat[1] if any(x.varies for x in outputs))
        inner = (x for eqn in steps for x in core.jaxprs_in_params(eqn.params))
        made = (var.aval for x in inner for eqn in equations(x) for var in eqn.outvars)
        return max([self.width, *(math.prod(getattr(aval, "shape", ())) for aval in made)])

    @cached_property
    def work(self) -> int:
        """The size of the largest array that one evaluation reads: a rough measure of its cost."""
        return self._largest(varying=False)


class Program(eqx.Module):
    """A function of one vector, as static code and a pytree of constants."""

    code: Code = eqx.field(static=True)
    constants: tuple[Array, ...]

    @property
    def width(self) -> int:
        return self.code.width

    def prepare(self) -> Callable[[Array], Any]:
        """Do the array work that depends on the constants alone, and return the rest.

        Call it outside a loop: XLA would repeat `gammaln(y + 1)` or `log(x)` in every iteration.
        """
        arguments, steps, results = self.code.flat
        known = dict(zip(arguments[1:], self.constants, strict=True))

        repeated = []
        costly: set[_Slot] = set()
        for step in steps:
            eqn, inputs, outputs = step
            varies = bool(eqn.effects) or any(slot.varies for slot in inputs)
            if not varies:
                _run(step, known)
            # Each stored value costs a kernel to compile, which simple arithmetic does not repay.
            is_small = all(math.prod(slot.aval.shape) < 32 for slot in inputs + outputs)
            if not is_small or eqn.primitive.name in _COSTLY or costly.intersection(inputs):
                costly.update(outputs)
            if varies or outputs[0] not in costly or eqn.primitive.name in _VIEWS:
                repeated.append(step)

        def evaluate(point: Array) -> Any:
            values = {**known, arguments[0]: point}
            for step in repeated:
                _run(step, values)
            outputs = [jnp.asarray(values.get(slot, slot.value)) for slot in results]
            return jax.tree.unflatten(self.code.tree, outputs)

        return jax.jit(evaluate)

    @jax.jit
    def index_ranges(self) -> Array:
        """For each axis of the code's `lookups`: the least and greatest index, and its length."""
        arguments, steps, _ = self.code.flat
        known, rows = dict(zip(arguments[1:], self.constants, strict=True)), []
        for step in steps:
            if not step[0].effects and not any(slot.varies for slot in step[1]):
                _run(step, known)
        for eqn, (operand, *indices) in self.code.lookups:
            starts = [jnp.asarray(known.get(slot, slot.value), int) for slot in indices]
            axes: Any = range(len(starts))
            if eqn.primitive.name == "gather":
                axes = eqn.params["dimension_numbers"].start_index_map
                starts = list(jnp.moveaxis(starts[0], -1, 0))
            for axis, start in zip(axes, starts, strict=True):
                last = start.max(initial=-1) + eqn.params["slice_sizes"][axis] - 1
                rows.append([start.min(initial=0), last, operand.aval.shape[axis]])
        return jnp.array(rows).reshape(-1, 3)


class Frozen(_Digest):
    """A user's function of single numbers, traced now, as a static value that compares by content.

    An argument that is two unsigned words reaches the function as a random key.
    """

    def __init__(self, function: Callable[..., Any], name: str, *examples: Array) -> None:
        def call(*args: Array) -> Array:
            keyed = (jax.random.wrap_key_data(x) if x.ndim else x for x in args)
            return jnp.asarray(function(*keyed), float)

        self._closed, self._count = jax.make_jaxpr(call)(*examples), len(examples)
        if is_traced(self._closed.consts) or self._closed.out_avals[0].shape:
            raise TypeError(
                f"{name} must map single numbers to one number, and may use parameters and data "
                f"only through its arguments: pass them after {name}, as in Custom(f, mu, sigma)."
            )
        super().__init__((_digest(self._closed, lifted=False, rules=True),))

    def __call__(self, *args: Array) -> Array:
        return core.jaxpr_as_fun(self._closed)(*args[: self._count])[0]


@functools.lru_cache(maxsize=256)
def _first_equal(code: Code) -> Code:
    """One object for equal code, so that it is analysed once and compares by identity."""
    return code


def trace(function: Callable[[Array], Any], size: int, rules: bool = True) -> Program:
    """Trace a function of a vector with `size` entries, lifting its constants to arguments.

    Without `rules`, code that differs only in its custom derivatives counts as equal. That saves
    tracing them, for a program that will not be differentiated.
    """
    point = jax.ShapeDtypeStruct((size,), jnp.float64)

    def lifted(x: Array) -> Any:
        """A result that is a constant number passes through an operation, to be lifted too."""
        return jax.tree.map(
            lambda y: y if is_traced(y) or np.ndim(y) else jnp.where(True, y, y), function(x)
        )

    closed, shapes = jax.make_jaxpr(lifted, return_shape=True)(point)
    literals = [
        var.val
        for eqn in _split(closed)[0].eqns
        for i, var in enumerate(eqn.invars)
        if _is_lifted(eqn, i)
    ]
    return Program(_first_equal(Code(closed, shapes, rules)), (*closed.consts, *literals))
