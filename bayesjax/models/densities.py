"""A model's parts at given values of its parameters: information, prior and likelihood."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.supports import Simplex
from ..numerics.estimate import Estimate
from ..numerics.newton import derivatives
from ..tracing.inputs import Array, as_key, as_size, is_traced, on_host, require
from ..tracing.loops import batch_size, map_in_batches
from ..tracing.program import Program
from .binding import Binding, flatten
from .information import expected_information
from .jeffreys import JeffreysTerm
from .model import Model, Params, require_likelihood
from .target import Evaluation


def independent_entries(binding: Binding) -> tuple[np.ndarray, Callable[[Array], Array]]:
    """The entries other than the last of each simplex, and the function that restores those."""
    supports = binding.for_users(binding.supports)
    parts = zip(
        binding.layout.split(np.arange(binding.layout.size)).values(), supports, strict=True
    )
    kept = np.concatenate(
        [(x[..., :-1] if isinstance(s, Simplex) else x).ravel() for x, s in parts]
    )

    def restore(entries: Array) -> Array:
        return flatten(
            jnp.concatenate([x, 1 - x.sum(-1, keepdims=True)], -1) if isinstance(s, Simplex) else x
            for x, s in zip(binding.free.split(entries).values(), supports, strict=True)
        )

    return kept, (lambda entries: entries) if len(kept) == binding.layout.size else restore


def _inside(binding: Binding, params: Mapping[str, Any]) -> Array:
    """The user's values as one vector, checked against the supports."""
    values = binding.layout.join(params, "params")
    free = on_host(binding.unconstrain(values))
    return require((free == free).all(), values, "params must lie within their supports")


@jax.jit
def _expected(program: Program, x: Array, copies: Array) -> Array:
    return expected_information(program.prepare(), x, program.code.varies, copies)


@jax.jit
def _observed(program: Program, x: Array) -> Array:
    return derivatives(program.prepare(), x, program.width)[2]


@jax.jit(static_argnums=4)
def _simulated(
    program: Program, x: Array, copies: Array, key: Array, draws: int
) -> tuple[Array, Array]:
    law, change = jax.linearize(program.prepare(), x)
    changes = jax.vmap(change)(jnp.eye(len(x)))

    def one(key: Array) -> Array:
        y = jax.lax.stop_gradient(law).sample(key)
        # Squaring each observation's score, and not their sum, leaves out terms of mean zero.
        scores = jax.vmap(lambda d: jax.jvp(lambda law: law.log_prob(y), (law,), (d,))[1].ravel())
        return (rows := scores(changes)) @ (rows * jnp.reshape(copies, (1, -1))).T

    each = map_in_batches(one, jax.random.split(key, draws), batch_size(program.width * len(x)))
    return each.mean(0), each.std(0, ddof=1) / np.sqrt(draws)


def fisher_information(
    model: Any,
    params: Mapping[str, Any],
    data: Any = None,
    *,
    kind: Literal["expected", "observed"] = "expected",
    key: Array = None,
    draws: int = 4000,
) -> Any:
    """The Fisher information matrix of all the observations, on the parameters' own scale.

    Rows follow the order of the parameters, each flattened, without the last entry of a simplex.
    The expected information is exact for the built-in families, or a sum or quadrature where they
    have no formula, as for `Custom`. It needs `data["y"]` only for its shape.

    Args:
        kind: "observed" gives minus the Hessian of the log likelihood, or of a `LogDensity`.
        key: Estimate the expected information from `draws` simulated data sets instead. The
            result is then an `Estimate`, with the standard error of each entry.

    >>> model = bj.Model({"p": bj.Beta(1, 1)}, lambda params: bj.Binomial(20, params["p"]))
    >>> print(bj.fisher_information(model, {"p": 0.2}))
    [[125.]]
    """
    if kind not in ("expected", "observed"):
        raise ValueError(f"kind must be 'expected' or 'observed', but is {kind!r}.")
    binding = Binding(model, data)
    kept, restore = independent_entries(binding)
    x = _inside(binding, params)[kept]

    def log_likelihood(x: Array) -> Array:
        terms, _ = model.terms(*binding.from_values(restore(x)), binding.data)
        return jnp.sum(list(terms.values())[-1])

    if kind == "observed":
        return _observed(binding.trace(log_likelihood, len(kept), is_density=True), x)
    require_likelihood(model, "The expected information")
    program = binding.trace(lambda x: _law(binding, restore(x)), len(kept), is_density=True)
    copies = model.copies(program.code.shapes, binding.data)
    if key is not None:
        return Estimate(*_simulated(program, x, copies, as_key(key), as_size(draws, "draws", 2)))
    matrix = _expected(program, x, copies)
    if not is_traced(matrix) and np.isnan(matrix).any():
        raise ValueError(
            "The expected information is NaN. Either params lie on a boundary, or the likelihood "
            "does not add up to 1, or it is too rough to integrate: give a key to simulate it."
        )
    return matrix


def _law(binding: Binding, values: Array) -> Any:
    params, data = binding.from_values(values)[0], binding.data
    if data.observations is None:
        return binding.model.law(params, data)
    return binding.model.observe(params, data)[0]


def log_priors(binding: Binding) -> Program:
    """From the parameters' values to the log prior of each, Jeffreys' under the key "jeffreys"."""
    model, term = binding.model, None

    def evaluate(x: Array) -> Evaluation:
        params, _, slopes = binding.from_free(x)
        law = model.law(params, binding.data)
        return Evaluation(0.0, 0.0, flatten(slopes).sum(), 0.0, (), law, False)

    if model.blocks:
        program = binding.trace(evaluate, binding.free.size, is_density=True)
        term = JeffreysTerm.bind(binding, program)

    def each(values: Array) -> dict[str, Array]:
        params, entries = binding.from_values(values)
        found = dict(zip(model.names, model.log_priors(params, entries).values(), strict=True))
        if term is not None:
            found["jeffreys"] = _jeffreys_at(term, program, binding.unconstrain(values))
        return found

    return binding.trace(each)


@jax.jit
def _jeffreys_at(term: JeffreysTerm, program: Program, x: Array) -> Array:
    return term.prepare(program)(x)


def log_likelihoods(binding: Binding) -> Program:
    """From the parameters' values to the log likelihood of each observation, without its weight."""

    def each(values: Array) -> Array:
        law, y = binding.model.observe(binding.from_values(values)[0], binding.data)
        return law.log_prob(y)

    return binding.trace(each)


@jax.jit
def _total(program: Program, values: Array) -> Array:
    return flatten(program.prepare()(values).values()).sum()


def log_prior(
    model: Any,
    params: Mapping[str, Any],
    data: Any = None,
    *,
    transform: Callable[[Params], Any] | None = None,
) -> Array:
    """The log prior density at `params`, without a constant if the prior is improper.

    Args:
        model: A `Model`, or just a dict of priors.
        data: Needed if the prior depends on them, as Jeffreys' does.
        transform: A one-to-one function of the parameters. The result is then the density that
            the prior implies for `transform(params)`, at that value.

    >>> flat = {"p": bj.Flat(bj.bounded(0, 1))}
    >>> odds = lambda params: params["p"] / (1 - params["p"])
    >>> print(f"{jnp.exp(bj.log_prior(flat, {'p': 0.5}, transform=odds)):.2f}")
    0.25
    """
    model = Model(model, lambda _: None) if isinstance(model, Mapping) else model  # type: ignore[arg-type,return-value]
    binding = Binding(require_likelihood(model, "log_prior"), data)
    values = _inside(binding, params)
    total = _total(log_priors(binding), values)
    if transform is None:
        return total
    kept, restore = independent_entries(binding)

    def image(x: Array) -> Array:
        return flatten(jax.tree.leaves(transform(binding.layout.split(restore(x)))))

    jacobian = jax.jacfwd(image)(values[kept])
    if len(jacobian) != len(kept):
        raise ValueError(
            f"transform gives {len(jacobian)} numbers for {len(kept)} free ones, so it is not "
            "one-to-one. For such a quantity, look at draws from bj.simulate."
        )
    return total - jnp.linalg.slogdet(jacobian)[1]
