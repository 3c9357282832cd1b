"""Two ways to get more from XLA's CPU compiler in JAX 0.10, the last series for Python 3.11.

Its runtime dispatches each operation of a loop by itself, which makes NUTS on a small model 5 to 20
times slower than its arithmetic; `fused` asks for one kernel, as newer versions do unasked. And its
default code generator takes half as long again to compile these programs as the older one that
`Compiled` selects.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from .inputs import Array, is_key
from .loops import on_cpu, transforming
from .program import equations

# What the single-kernel emitter can do. Scatters, sorts and LAPACK calls need the runtime.
_FUSIBLE = frozenset(
    """abs add add_any and atan atan2 broadcast_in_dim ceil clamp concatenate
    cond convert_element_type copy cos cumsum custom_jvp_call digamma div dot_general dynamic_slice
    dynamic_update_slice eq erf erfc exp expm1 floor gather ge gt integer_pow iota is_finite jit le
    lgamma log log1p logistic lt max min mul ne neg not or pad pow reduce_and reduce_max reduce_min
    reduce_or reduce_sum rem reshape rev round rsqrt scan select_n
    sign sin slice split sqrt square squeeze stack stop_gradient sub tan tanh transpose unstack
    while""".split()  # noqa: SIM905
)
# Beyond this, dispatch is negligible beside the arithmetic.
_MAX_SIZE = 4096
# A fused loop cannot call out to the library that XLA prefers for matrix products.
FUSING_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}


def _applies() -> bool:
    return on_cpu() and jax.__version_info__ < (0, 11)


class Compiled:
    """`jax.jit`, with the compiler options that only an outermost call may carry."""

    def __init__(
        self, function: Callable[..., Any], static_argnums: Any = (), **options: Any
    ) -> None:
        self._inner = jax.jit(function, static_argnums=static_argnums)
        options["xla_cpu_use_fusion_emitters"] = False
        self._outer = jax.jit(function, static_argnums=static_argnums, compiler_options=options)

    def _choose(self, *args: Any) -> Any:
        return self._outer if _applies() and not transforming(args) else self._inner

    def __call__(self, *args: Any) -> Any:
        return self._choose(*args)(*args)

    def prepare(self, *args: Any) -> None:
        """Compile for arguments like these, without running."""
        self._choose(*args).lower(*args).compile()


class Elementwise(Compiled):
    """For long arrays the default code generator repays its time, with code twice as fast."""

    def _choose(self, *args: Any) -> Any:
        is_long = any(getattr(x, "size", 1) > 256 for x in jax.tree.leaves(args))
        return self._inner if is_long else super()._choose(*args)


def can_fuse(function: Callable[..., Any], *args: Any) -> bool:
    """Whether a loop around `function` needs `fused`, and would compile with it."""
    if not _applies():
        return False
    return all(
        eqn.primitive.name in _FUSIBLE
        and all(var.aval.size < _MAX_SIZE for var in [*eqn.invars, *eqn.outvars])
        for eqn in equations(jax.make_jaxpr(function)(*args))
    )


def gather_without_scatter(gather: Callable[..., Any], operand: Array, indices: Array) -> Any:
    """Indexing, as in `effects[group]`, with a plain loop for its gradient, which can be fused."""
    if operand.dtype != jnp.float64 or operand.size == 0:
        return gather(operand, indices)

    def pull_back(indices: Array, cotangents: list[Array]) -> tuple[Array, None]:
        # Where each result came from. The fraction tells a position from a fill value.
        labels = jnp.arange(size, dtype=float).reshape(shape) + 0.3125
        origins = gather(labels, indices)[0].ravel() - 0.3125
        is_real = (origins == jnp.floor(origins)) & (origins >= 0) & (origins < size)
        amounts = jnp.where(is_real, cotangents[0].ravel(), 0.0)

        def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
            entry = jax.lax.dynamic_index_in_dim(total, pair[0]) + pair[1]
            return jax.lax.dynamic_update_index_in_dim(total, entry, pair[0], 0), None

        pairs = jnp.where(is_real, origins, 0).astype(jnp.uint32), amounts
        return jax.lax.scan(add, jnp.zeros(size), pairs)[0].reshape(shape), None

    size, shape = operand.size, operand.shape
    take = jax.custom_vjp(lambda operand, indices: gather(operand, indices))
    take.defvjp(lambda operand, indices: (gather(operand, indices), indices), pull_back)
    return take(operand, indices)


def fused(loop: Callable[[Any], Any], carry: Any) -> tuple[Any, Array]:
    """`loop(carry)` as one kernel, and a witness that the caller must return with its results.

    The emitter aborts the process if optimisation leaves an argument of the kernel unused. The
    witness reads every one of them, so that none can be.
    """
    closed, shapes = jax.make_jaxpr(loop, return_shape=True)(carry)
    inputs = [*closed.consts, *jax.tree.leaves(carry)]

    @jax.jit
    def kernel(passed: list[Array]) -> tuple[Array, list[Array]]:
        pairs = zip(passed, inputs, strict=True)
        values = [jnp.zeros(x.shape, x.dtype) if given is None else given for given, x in pairs]
        count = len(closed.consts)
        results = jax.core.eval_jaxpr(closed.jaxpr, values[:count], *values[count:])
        return jnp.stack([_first_number(x) for x in passed if x is not None]), results

    witness, results = kernel([x if jnp.size(x) else None for x in inputs])
    witness = set_xla_metadata(witness, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(jax.tree.structure(shapes), results), witness


def _first_number(x: Array) -> Array:
    return jnp.real(jax.random.key_data(x) if is_key(x) else x).ravel()[0].astype(float)
