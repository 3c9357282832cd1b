"""Two ways to get more from XLA's CPU compiler in JAX 0.10, the last series for Python 3.11.

Its runtime dispatches each operation of a loop by itself, which makes NUTS on a small model 5 to 20
times slower than its arithmetic; `fused` asks for one kernel, as newer versions do unasked. And its
default code generator takes half as long again to compile these programs as the older one that
`Compiled` selects.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from .loops import on_cpu, transforming
from .program import equations

# What the single-kernel emitter can do. Scatters, sorts and LAPACK calls need the runtime.
_FUSIBLE = frozenset(
    """abs bitcast_convert_type shift_left shift_right_arithmetic add add_any and atan atan2 broadcast_in_dim ceil clamp concatenate cond
    convert_element_type copy cos cumsum custom_jvp_call digamma div dot_general dynamic_slice
    dynamic_update_slice eq erf erfc exp expm1 floor gather ge gt integer_pow iota is_finite jit le
    lgamma log log1p logistic lt max min mul ne neg not or pad pow reduce_and reduce_max reduce_min
    reduce_or reduce_sum rem reshape rev round rsqrt scan select_n sign sin slice split sqrt square
    squeeze stack stop_gradient sub tan tanh transpose unstack while""".split()  # noqa: SIM905
)
# Beyond this, dispatch is negligible and XLA hands reductions to a library that cannot be fused.
_MAX_SIZE = 4096


def _applies() -> bool:
    return on_cpu() and jax.__version_info__ < (0, 11)


class Compiled:
    """`jax.jit`, with the compiler options that only an outermost call may carry."""

    def __init__(self, function: Callable[..., Any], static_argnums: Any = ()) -> None:
        self._inner = jax.jit(function, static_argnums=static_argnums)
        options = {"xla_cpu_use_fusion_emitters": False}
        self._outer = jax.jit(function, static_argnums=static_argnums, compiler_options=options)

    def _choose(self, *args: Any) -> Any:
        return self._outer if _applies() and not transforming(args) else self._inner

    def __call__(self, *args: Any) -> Any:
        return self._choose(*args)(*args)

    def prepare(self, *args: Any) -> None:
        """Compile for arguments like these, without running."""
        self._choose(*args).lower(*args).compile()


def can_fuse(function: Callable[..., Any], *args: Any) -> bool:
    """Whether a loop around `function` needs `fused`, and would compile with it."""
    if not _applies():
        return False
    return all(
        eqn.primitive.name in _FUSIBLE
        and all(var.aval.size < _MAX_SIZE for var in [*eqn.invars, *eqn.outvars])
        for eqn in equations(jax.make_jaxpr(function)(*args))
    )


def fused(loop: Callable[..., Any]) -> Callable[..., Any]:
    """`loop`, marked to be compiled as one kernel."""

    def marked(*args: Any) -> Any:
        (first, *rest), tree = jax.tree.flatten(jax.jit(loop)(*args))
        first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(tree, [first, *rest])

    return marked
