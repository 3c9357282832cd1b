"""Proposals and conditionals that users write, as programs on the unconstrained coordinates.

A program takes one vector of floats, so a random key enters it as its two 32-bit words.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..distributions.supports import Interval
from ..tracing.inputs import Array, is_traced, on_host
from ..tracing.program import Program
from .binding import Binding, flatten
from .model import Params, call
from .priors import support_of


def random_words(key: Array, count: int) -> Array:
    """A row of two words for each of `count` keys."""
    return on_host(jax.random.bits(key, (count, 2), jnp.uint32)).astype(float)


def keys_from(words: Array, count: int) -> Array:
    return jax.random.split(jax.random.wrap_key_data(words.astype(jnp.uint32)), count)


def _fit_shape(law: Any, name: str, binding: Binding) -> Distribution:
    """A parameter's proposal, checked and in its shape."""
    law, shape = (
        getattr(law, "posterior", law),
        binding.layout.shapes[binding.layout.names.index(name)],
    )
    if not isinstance(law, Distribution) or law.is_discrete:
        raise TypeError(f"{name!r} needs a continuous distribution to draw from, but got {law!r}.")
    if law.draw_shape not in [(), shape]:
        raise ValueError(f"{name!r} has shape {shape}, but its distribution {law.draw_shape}.")
    return law if law.draw_shape else law._broadcast(shape)


def _log_jacobian(binding: Binding, x: Array) -> Array:
    return flatten(binding.from_free(x)[2]).sum()


def _refuse_narrower(law: Distribution, own: Any, name: str) -> None:
    if isinstance(own, Interval) and isinstance(law.support, Interval):
        (lower, upper), (least, most) = law.support.bounds, own.bounds
        if not is_traced(own, lower, upper) and (np.any(lower > least) or np.any(upper < most)):
            raise ValueError(f"The proposal of {name!r} does not cover the parameter's support.")


def independent_proposal(binding: Binding, proposal: Mapping[str, Any]) -> Program:
    """From a key to a draw of all the parameters and its log density."""
    names = binding.layout.names
    if not isinstance(proposal, Mapping) or set(proposal) != set(names):
        raise TypeError(f"proposal must be a dict with a distribution for each of {list(names)}.")
    supports = dict(
        zip(names, binding.for_users(map(support_of, binding.model.entries)), strict=True)
    )

    def draw(words: Array) -> tuple[Array, Array]:
        params: Params = {}
        log_density = jnp.zeros(())
        for key, (name, law) in zip(keys_from(words, len(names)), proposal.items(), strict=True):
            law = call(law, params, binding.data, tuple(proposal)) if callable(law) else law
            law = _fit_shape(law, name, binding)
            _refuse_narrower(law, supports[name], name)
            params[name] = law.sample(key)
            log_density += law.log_prob(params[name]).sum()
        x = binding.unconstrain(flatten(params[name] for name in names))
        return x, log_density + _log_jacobian(binding, x)

    return binding.trace(draw, 2)


def conditional_proposal(
    binding: Binding, names: tuple[str, ...], function: Callable[..., Any]
) -> tuple[Program, Program]:
    """For a move of some parameters: (key, x) to a new x, and (x, new x) to its log density."""
    layout, size = binding.layout, binding.free.size

    def at(x: Array) -> Params:
        return layout.split(flatten(binding.from_free(x)[0].values()))

    def laws(params: Params) -> dict[str, Distribution]:
        found = call(function, params, binding.data, layout.names)
        found = found if isinstance(found, Mapping) or len(names) > 1 else {names[0]: found}
        if not isinstance(found, Mapping) or set(found) != set(names):
            raise TypeError(f"The function must return a dict of distributions for {list(names)}.")
        return {name: _fit_shape(found[name], name, binding) for name in names}

    def draw(inputs: Array) -> Array:
        params = at(inputs[2:])
        pairs = zip(laws(params).items(), keys_from(inputs[:2], len(names)), strict=True)
        params |= {name: law.sample(key) for (name, law), key in pairs}
        return binding.unconstrain(flatten(params.values()))

    def log_density(inputs: Array) -> Array:
        old, new = at(inputs[:size]), at(inputs[size:])
        terms = flatten(law.log_prob(new[name]) for name, law in laws(old).items())
        return terms.sum() + _log_jacobian(binding, inputs[size:])

    return binding.trace(draw, size + 2), binding.trace(log_density, 2 * size)
