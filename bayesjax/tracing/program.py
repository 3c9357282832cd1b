"""A user's function, traced afresh and split into hashable code and the numbers that it uses.

Passing a function to `jit` as a static argument caches on its identity: a changed global gives a
stale answer, and a re-created lambda compiles again. A `Program` caches on what the function does.
"""

import functools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .inputs import Array, is_traced, on_one_device
from .jaxprs import Digest, bind, digest, is_lifted, operations, split, within
from .loops import on_cpu
from .one_way import both_ways, is_equinox_check, is_one_way, is_solver
from .stale import trace_afresh

# Free inside a fused loop, and a waste of memory traffic if stored.
_VIEWS = ("broadcast_in_dim", "iota", "reshape", "squeeze")
_COSTLY = ("lgamma", "custom_jvp_call")


class Slot:
    """A value in a flattened jaxpr."""

    def __init__(self, aval: Any, value: Any = None, varies: bool = False) -> None:
        self.aval, self.value, self.varies = aval, value, varies


def _power(base: Array, exponent: Array, exponent_varies: bool) -> Array:
    """A power whose slope at a base of 0 is 0, where JAX's is infinite.

    A base such as `dose / c` stays 0 whatever the parameters, and 0 × ∞ would be NaN.
    """
    is_edge = (base == 0) & (exponent_varies | (exponent != jnp.floor(exponent)))
    limit = jnp.where(exponent > 0, 0.0, jnp.where(exponent == 0, 1.0, jnp.inf))
    return jnp.where(is_edge, limit, jnp.where(is_edge, 1.0, base) ** exponent)


def run(step: Any, values: dict[Slot, Any]) -> None:
    eqn, inputs, outputs = step
    operands, name = [values.get(slot, slot.value) for slot in inputs], eqn.primitive.name
    is_root = name in ("pow", "sqrt") and inputs[0].varies and inputs[0].aval.dtype == np.float64
    if is_root and name == "sqrt":
        is_zero = operands[0] == 0
        results = [jnp.where(is_zero, 0.0, jnp.sqrt(jnp.where(is_zero, 1.0, operands[0])))]
    elif is_root and (inputs[1].value is None or np.any(np.asarray(inputs[1].value) % 1)):
        results = [_power(operands[0], operands[1], inputs[1].varies)]
    else:
        results = bind(eqn, operands)
    values.update(zip(outputs, results, strict=True))


class Code(Digest):
    """The operations of a traced function, with calls inlined. Equal code computes the same."""

    def __init__(self, closed: Any, shapes: Any, rules: bool, is_density: bool) -> None:
        self.shapes, self.tree, self.is_density = shapes, jax.tree.structure(shapes), is_density
        super().__init__((digest(closed, lifted=True, rules=rules), self.tree, rules, is_density))
        jaxpr, _ = split(closed)
        # The jaxpr's parts, and not itself, so that a cached program keeps no data alive.
        self._source = jaxpr.constvars, jaxpr.invars, jaxpr.eqns, jaxpr.outvars
        self.size: int = jaxpr.invars[0].aval.size

    @cached_property
    def flat(self) -> tuple[list[Slot], list[Any], list[Slot]]:
        """The slots of the point and the constants; the steps; the slots of the results."""
        constvars, invars, eqns, outvars = self._source
        arguments = [Slot(invars[0].aval, varies=True), *(Slot(var.aval) for var in constvars)]
        steps = []

        def inline(eqns: Any, slots: dict[Any, Slot], outvars: Any, top: bool) -> list[Slot]:
            def read(var: Any, is_argument: bool = False) -> Slot:
                if is_argument:
                    arguments.append(Slot(var.aval))
                    return arguments[-1]
                return Slot(var.aval, var.val) if isinstance(var, core.Literal) else slots[var]

            for eqn in eqns:
                inputs = [read(var, top and is_lifted(eqn, i)) for i, var in enumerate(eqn.invars)]
                if eqn.primitive.name == "jit" and not is_equinox_check(eqn):
                    inner, consts = split(eqn.params["jaxpr"])
                    known = [Slot(v.aval, c) for v, c in zip(inner.constvars, consts, strict=True)]
                    scope = zip([*inner.constvars, *inner.invars], known + inputs, strict=True)
                    outputs = inline(inner.eqns, dict(scope), inner.outvars, top=False)
                else:
                    varies = any(slot.varies for slot in inputs)
                    outputs = [Slot(var.aval, varies=varies) for var in eqn.outvars]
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
    def one_way(self) -> list[Any]:
        """The steps that JAX can differentiate in one mode only, and those that depend on them."""
        steps = []
        reached: set[Slot] = set()
        for step in self.flat[1] if self.is_density else ():
            eqn, inputs, outputs = step
            if any(x.varies for x in inputs) and (reached.intersection(inputs) or is_one_way(eqn)):
                steps.append(step)
                reached.update(outputs)
        return steps

    @cached_property
    def has_solver(self) -> bool:
        """Whether it has a loop under a `custom_vjp`, whose time can vary without limit."""
        return any(is_solver(eqn) for eqn, _, _ in self.one_way)

    @cached_property
    def has_search(self) -> bool:
        """Whether it has a loop under a `custom_jvp`, as for a root or an inner maximum."""
        ruled = (eqn for eqn in self._varying if eqn.primitive.name == "custom_jvp_call")
        return any(x.primitive.name == "while" for eqn in ruled for x in within(eqn))

    @cached_property
    def _varying(self) -> list[Any]:
        return [eqn for eqn, inputs, _ in self.flat[1] if any(x.varies for x in inputs)]

    def _largest(self, varying: bool) -> int:
        steps = [(inputs, outputs) for _, inputs, outputs in self.flat[1]]
        slots = [x for ins, outs in steps if any(y.varies for y in outs) for x in ins + outs]
        sizes = [math.prod(slot.aval.shape) for slot in slots if slot.varies or not varying]
        return max([self.size, *sizes])

    @cached_property
    def width(self) -> int:
        """The size of the largest array that each further point needs, inside loops too."""
        nested = (x for eqn in self._varying for x in within(eqn) if x is not eqn)
        made = (getattr(var.aval, "size", 1) for eqn in nested for var in eqn.outvars)
        return max([self._largest(varying=True), *made])

    @cached_property
    def operations(self) -> int:
        """Roughly how many numbers one evaluation touches, counting each turn of a loop."""
        return max(sum(map(operations, self._varying)), 1)

    @cached_property
    def work(self) -> int:
        """The size of the largest array that one evaluation reads: a rough measure of its cost."""
        return self._largest(varying=False)


class Program(eqx.Module):
    """A function of one vector, as static code and a pytree of constants."""

    code: Code = eqx.field(static=True)
    constants: tuple[Array, ...]
    valid: Array = None  # NaN where a check of traced constants has failed

    @property
    def width(self) -> int:
        """Points go through a solver singly, and a search by few, as all wait for the slowest."""
        least = 2**17 if self.code.has_solver else 2**14 if self.code.has_search else 0
        return max(self.code.width, least * on_cpu())

    def prepare(self) -> Callable[[Array], Any]:
        """Do the array work that depends on the constants alone, and return the rest.

        Call it outside a loop: XLA would repeat `gammaln(y + 1)` or `log(x)` in every iteration.
        """
        arguments, steps, results = self.code.flat
        known = dict(zip(arguments[1:], self.constants, strict=True))

        repeated = []
        costly: set[Slot] = set()
        for step in steps:
            eqn, inputs, outputs = step
            varies = bool(eqn.effects) or any(slot.varies for slot in inputs)
            if not varies:
                run(step, known)
            # Each stored value costs a kernel to compile, which simple arithmetic does not repay.
            is_small = all(math.prod(slot.aval.shape) < 32 for slot in inputs + outputs)
            if not is_small or eqn.primitive.name in _COSTLY or costly.intersection(inputs):
                costly.update(outputs)
            if varies or outputs[0] not in costly or eqn.primitive.name in _VIEWS:
                repeated.append(step)

        deferred = set(map(id, self.code.one_way))

        def evaluate(point: Array) -> Any:
            values = {**known, arguments[0]: point if self.valid is None else point * self.valid}
            for step in repeated:
                if id(step) not in deferred:
                    run(step, values)
            for slot in (x for _, _, outputs in self.code.one_way for x in outputs if x in results):
                values[slot] = self._result(slot)(values[arguments[0]], *self.constants)
            outputs = [jnp.asarray(values.get(slot, slot.value)) for slot in results]
            return jax.tree.unflatten(self.code.tree, outputs)

        return jax.jit(evaluate)

    def _result(self, slot: Slot) -> Callable[..., Array]:
        """A result of `one_way` steps, as a function of the point and the constants."""
        (arguments, steps, _), needed = self.code.flat, {slot}
        for _, inputs, outputs in reversed(steps):
            needed.update(inputs if needed.intersection(outputs) else ())

        def evaluate(*inputs: Array) -> Array:
            values = dict(zip(arguments, inputs, strict=True))
            for step in (step for step in steps if needed.intersection(step[2])):
                run(step, values)
            return values[slot]

        return both_ways(evaluate, self.code.has_solver)


class Frozen(Digest):
    """A user's function of single numbers, traced now, as a static value that compares by content.

    An argument that is two unsigned words reaches the function as a random key.
    """

    def __init__(self, function: Callable[..., Any], name: str, *examples: Array) -> None:
        def call(*args: Array) -> Array:
            keyed = (jax.random.wrap_key_data(x) if x.ndim else x for x in args)
            return jnp.asarray(function(*keyed), float)

        self._closed, self._count = trace_afresh(call, examples, function)[0], len(examples)
        if is_traced(self._closed.consts) or self._closed.out_avals[0].shape:
            raise TypeError(
                f"{name} must map single numbers to one number, and may use parameters and data "
                f"only through its arguments: pass them after {name}, as in Custom(f, mu, sigma)."
            )
        super().__init__((digest(self._closed, lifted=False, rules=True),))

    def __call__(self, *args: Array) -> Array:
        return core.jaxpr_as_fun(self._closed)(*args[: self._count])[0]


@functools.lru_cache(maxsize=256)
def _first_equal(code: Code) -> Code:
    """One object for equal code, so that it is analysed once and compares by identity."""
    return code


def trace(
    function: Callable[[Array], Any],
    size: int,
    rules: bool = True,
    written: Any = None,
    is_density: bool = False,
) -> Program:
    """Trace a function of a vector with `size` entries, lifting its constants to arguments.

    Without `rules`, code that differs only in its custom derivatives counts as equal. That saves
    tracing them, for a program that will not be differentiated. `written` holds the user's own
    functions that it calls. One that `is_density` gets derivatives of any order, in either mode.
    """
    point = jax.ShapeDtypeStruct((size,), jnp.float64)

    def lifted(x: Array) -> Any:
        """A result that is a constant number passes through an operation, to be lifted too."""
        return jax.tree.map(
            lambda y: y if is_traced(y) or np.ndim(y) else jnp.where(True, y, y), function(x)
        )

    closed, shapes = trace_afresh(lifted, [point], written)
    literals = [
        var.val
        for eqn in split(closed)[0].eqns
        for i, var in enumerate(eqn.invars)
        if is_lifted(eqn, i)
    ]
    constants = (*map(on_one_device, closed.consts), *literals)
    return Program(_first_equal(Code(closed, shapes, rules, is_density)), constants)
