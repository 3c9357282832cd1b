"""Prediction at new inputs, and simulation from the prior or posterior predictive."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..distributions.custom import NO_DRAWS, Custom
from ..distributions.draws import unchecked_draws
from ..distributions.families.categorical import Categorical
from ..distributions.mixture import Mixture
from ..distributions.predictive import Predictive
from ..distributions.univariate import Univariate
from ..models.binding import Binding, flatten
from ..models.model import Params, require_likelihood
from ..models.proposals import keys_from, random_words
from ..tracing.inputs import Array, as_key, as_size, is_traced, namespace, on_host, refuse_too_many
from ..tracing.rows import map_rows
from .fit import Fit
from .posterior import Posterior, bind


def law_of_observations(binding: Binding, values: Array) -> Distribution:
    """The law of the observations, in the shape of `data["y"]` if that is there."""
    law = binding.model.law(binding.from_values(values)[0], binding.data)
    shape = jnp.shape(0.0 if binding.data.observations is None else binding.data.observations)
    return law._broadcast(
        jnp.broadcast_shapes(shape[: len(shape) - law.event_ndim], law.batch_shape)
    )


def _observations(key: Array, binding: Binding, values: Array) -> Array:
    program = binding.trace(
        lambda x: law_of_observations(binding, x[2:]).sample(keys_from(x[:2], 1)[0]),
        values.shape[1] + 2,
    )
    refuse_too_many(len(values), program.code.shapes.size, "a simulation")
    rows = random_words(key, len(values)), on_host(values)
    draws = map_rows(program, namespace(rows).concatenate(rows, 1))
    if not is_traced(draws) and np.isnan(draws).any() and np.isfinite(values).all():
        laws = binding.trace(lambda x: law_of_observations(binding, x)).code.shapes
        if isinstance(law := getattr(laws, "components", laws), Custom) and law.sampler is None:
            raise ValueError(NO_DRAWS)
    return draws


def _pool(laws: Any, weights: Array) -> Distribution:
    """One law from those of all the draws, which lie on the first axis."""
    axes = len(laws.batch_shape)
    # XLA would otherwise check the weights of every row while it compiles, for many seconds.
    weights = jax.lax.optimization_barrier(weights) if is_traced(laws) else weights
    laws = jax.tree.map(lambda x: namespace(x).moveaxis(x, 0, axes - 1), laws)
    if isinstance(laws, Categorical):
        return Categorical(jnp.einsum("...sk,s->...k", laws.probs, weights))
    if isinstance(laws, Mixture):
        shares = laws.weights * weights.reshape(*[1] * (axes - 1), -1, 1)
        merged = jax.tree.map(
            lambda x: x.reshape(*laws.batch_shape[:-1], -1), (shares, laws.components)
        )
        weights, laws = merged
    return Predictive(weights, laws)


def _refuse_boundary(fit: Any) -> None:
    if (
        isinstance(fit, Fit)
        and not is_traced(fit)
        and np.all(fit.ok)
        and not fit._law().is_known.all()
    ):
        raise ValueError(
            "An estimate is at or near a boundary, where its curvature says little of its "
            "uncertainty. Predict from bj.infer, or ask for kind='plug-in'."
        )


def with_new_latent_values(key: Array, binding: Binding, fit: Fit) -> Array:
    """The fit's values, with the latent ones drawn from their priors at the estimates."""
    names, (fitted, _) = binding.model.names, binding.from_values(fit.values)

    def choose(name: str, prior: Any) -> Array:
        if name not in fit.latent_names:
            return fitted[name]
        if not binding.model.is_proper(prior):
            raise ValueError(f"The prior of {name!r} is improper, so it has no draws.")
        return prior.sample(jax.random.fold_in(key, names.index(name)))

    return flatten(binding.model.unfold(choose, binding.data)[0].values())


def predict(
    key: Array,
    model: Any,
    post: Posterior | Fit,
    data: Any = None,
    *,
    kind: Literal["observation", "mean", "plug-in"] = "observation",
    draws: int | None = None,
) -> Distribution:
    """The posterior predictive distribution at the inputs in `data`, which need no "y".

    For an observation it is the average of the likelihood over the posterior's draws, so that its
    density, tails and moments carry no further noise. For a vector-valued one it is simulated. A
    `Fit` stands for the normal law of its estimates and latent values.

    Args:
        kind: "mean" is the posterior of the observation's expected value. "plug-in" is the
            likelihood at the posterior mean or the estimates, which ignores uncertainty and so is
            too narrow.
        draws: Use only so many of the posterior's draws, to save time and memory.
    """
    if kind not in ("observation", "mean", "plug-in"):
        raise ValueError(f"kind must be 'observation', 'mean' or 'plug-in', but is {kind!r}.")
    key, binding = as_key(key), bind(post, model, data, "predict", same_observations=False)
    if isinstance(post, Fit) and kind == "plug-in":
        values, weights = post.values[None], np.ones(1)
    else:
        _refuse_boundary(post)
        values, weights = post._thinned(draws)
    program = binding.trace(
        lambda x: (
            law_of_observations(binding, x).mean()
            if kind == "mean"
            else law_of_observations(binding, x)
        )
    )
    if kind == "plug-in":
        return jax.tree.map(lambda x: x[0], map_rows(program, (weights @ values)[None]))
    size = sum(leaf.size for leaf in jax.tree.leaves(program.code.shapes))
    refuse_too_many(len(values), size, "predict")
    if kind == "mean":
        return unchecked_draws(map_rows(program, values), weights)
    if not isinstance(program.code.shapes, Univariate):
        return unchecked_draws(_observations(key, binding, values), weights)
    return _pool(map_rows(program, values), weights)


class Simulation(NamedTuple):
    """Draws of the parameters, and for each a whole data set. The draws are on the first axis."""

    params: Params
    y: Array


def simulate(
    key: Array,
    model: Any,
    data: Any = None,
    *,
    post: Posterior | Fit | None = None,
    draws: int = 1000,
) -> Simulation:
    """Simulate data sets from the prior predictive, or given `post` from the posterior predictive.

    Given a `Fit`, they are simulated at its estimates, with new latent values for each.
    `data` holds the inputs. Its "y", if there is one, only supplies the shape.
    """
    (key, observation_key), draws = jax.random.split(as_key(key)), as_size(draws, "draws")
    if post is not None:
        binding = bind(post, model, data, "simulate", same_observations=False)
        refuse_too_many(draws, binding.layout.size, "simulate")
        if isinstance(fit := post, Fit):
            program = binding.trace(
                lambda words: with_new_latent_values(keys_from(words, 1)[0], binding, fit), 2
            )
            values = map_rows(program, random_words(key, draws))
        else:
            values = post._sample(key, draws)
    else:
        binding = Binding(require_likelihood(model, "simulate"), data)
        refuse_too_many(draws, binding.layout.size, "simulate")
        if not all(binding.propriety):
            names = [
                x for x, ok in zip(binding.layout.names, binding.propriety, strict=True) if not ok
            ]
            raise ValueError(f"The prior of {names} is improper, so it has no draws. Give post=.")

        def from_prior(words: Array) -> Array:
            keys = dict(zip(model.names, keys_from(words, len(model.names)), strict=True))
            return flatten(
                model.unfold(lambda x, prior: prior.sample(keys[x]), binding.data)[0].values()
            )

        values = map_rows(binding.trace(from_prior, 2), random_words(key, draws))
    return Simulation(binding.layout.split(values), _observations(observation_key, binding, values))
