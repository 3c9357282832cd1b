"""What every exact update shares: the result, chaining, and mixtures of conjugate priors."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.families.unit import Beta, Uniform
from ..distributions.mixture import Mixture
from ..models.priors import Flat, as_distribution
from ..numerics.special import log_weighted_sum
from ..numerics.splitmix import hash_each
from ..tracing.inputs import (
    Array,
    ArrayLike,
    Domain,
    broadcast,
    checked,
    is_traced,
    on_host,
    require,
)


class Update(eqx.Module):
    """The result of an exact update. Pass it as the next prior to carry its evidence forward.

    Attributes:
        posterior: Of the same family as the prior.
        log_evidence: The log marginal likelihood of what was given, with all constants; NaN under
            an improper prior. Sufficient statistics have their own constant, unlike raw data's.
        shrinkage: The weight of the prior mean in the posterior mean.
        prior_sample_size: How much data the prior is worth, in the units of the sample size.
        proper: Whether the prior was proper.
        fingerprint: A hash of the observations.
    """

    posterior: Any
    log_evidence: Array
    shrinkage: Array
    prior_sample_size: Array
    fingerprint: Array
    proper: bool = eqx.field(static=True)
    is_discrete: ClassVar[bool] = False  # whether the evidence is a probability, not a density

    def _mix(self, predict: Callable[..., Any], **design: Array) -> Any:
        """A predictive distribution, component by component if the posterior is a mixture."""
        if not isinstance(self.posterior, Mixture):
            return predict(self.posterior, **design)
        design = {name: value[..., None] for name, value in design.items()}
        return Mixture(self.posterior.weights, predict(self.posterior.components, **design))

    def __repr__(self) -> str:
        single = not is_traced(self) and np.ndim(self.log_evidence) == 0
        evidence = f", log_evidence={self.log_evidence:.6g}" if single and self.proper else ""
        return f"Update(posterior={self.posterior!r}{evidence})"


class Step(NamedTuple):
    """What a family works out for a prior that is no mixture."""

    posterior: Any
    log_evidence: Array
    prior_size: Array
    data_size: Array


def evidence(prior: Any, posterior: Any, log_likelihood: Callable[[Array], Array]) -> Array:
    """Likelihood × prior / posterior, which is the same at every value of the parameter.

    At the posterior mean each factor is accurate, where differences of log Γ would cancel.
    """
    at = jax.lax.stop_gradient(posterior._mean())
    if isinstance(getattr(posterior.support, "upper", None), float):
        at = jnp.minimum(at, 1 - 2**-53)
    return log_likelihood(at) + (prior._log_prob(at) - posterior._log_prob(at))


def observations(y: ArrayLike, domain: Domain, name: str = "y") -> Array:
    y = checked(y, name, domain)
    if y.ndim > 1 and y.shape[-1] == 1 and y.shape[-2] > 1:
        raise ValueError(
            f"{name} has shape {y.shape}, which would be {y.shape[-2]} data sets of one "
            "observation each. Flatten it, or give sufficient statistics for a batch."
        )
    return y if y.ndim else y[None]


def either(function: str, y: ArrayLike, **statistics: ArrayLike) -> bool:
    """Whether raw data were given, rather than all of the sufficient statistics."""
    given = [value is not None for value in statistics.values()]
    if any(given) if y is not None else not all(given):
        raise TypeError(f"{function} takes either raw data y, or {' and '.join(statistics)}.")
    return y is not None


def unpack(prior: Any, function: str, *families: type) -> tuple[Any, Update | None]:
    """The prior itself, checked for its family, and the update that it came from, if any."""
    law = prior.posterior if isinstance(prior, Update) else as_distribution(prior)
    if isinstance(law, Uniform) and Beta in families:
        lower, upper = on_host(law.lower), on_host(law.upper)
        message = f"A uniform prior of conjugate.{function} must be from 0 to 1, with a width of 1"
        one = require((lower == 0) & (upper == 1), upper - lower, message)
        law = Beta(one, one)
    family = type(law.components if isinstance(law, Mixture) else law)
    if not issubclass(family, families):
        raise TypeError(
            f"The prior of conjugate.{function} must be a {families[0].__name__}, but is a "
            f"{family.__name__}. For other priors, write a bj.Model."
        )
    return law, prior if isinstance(prior, Update) else None


def finish(
    kind: type, step: Step, proper: bool, mark: Array, before: Update | None, *more: Any
) -> Any:
    posterior, log_evidence, prior_size, data_size = step
    log_evidence = log_evidence if proper else log_evidence * jnp.nan
    if before is not None:
        log_evidence, mark = log_evidence + before.log_evidence, mark + before.fingerprint
    sizes = prior_size / (prior_size + data_size), prior_size
    fields = jnp.broadcast_arrays(log_evidence, *sizes, mark)
    return kind(posterior, *fields, proper and (before is None or before.proper), *more)


def update(
    kind: type,
    rule: Callable[..., Step],
    prior: tuple[Any, Update | None],
    statistics: dict[str, Array],
    raw: tuple[Array, Array] | None = None,
    more: tuple[Array, ...] = (),
    hashed: int | None = None,
) -> Any:
    """Apply `rule(prior, *statistics)`, to each component if the prior is a mixture.

    `raw` holds the observations, and the log probability of them given their statistics. Without
    it, the first `hashed` statistics stand for the observations.
    """
    law, before = prior
    shape = np.broadcast_to(0.0, getattr(law, "draw_shape", ()))
    broadcast(prior=shape, **statistics)
    return _update(kind, rule, hashed, law, before, tuple(statistics.values()), raw, more)


@jax.jit(static_argnums=(0, 1, 2))
def _update(
    kind: type, rule: Any, hashed: Any, law: Any, before: Any, statistics: Any, raw: Any, more: Any
) -> Any:
    with jax.numpy_rank_promotion("allow"):
        if isinstance(law, Mixture):
            each = rule(law.components, *(x[..., None] for x in statistics))
            total = log_weighted_sum(law.weights, each.log_evidence)
            gains = jnp.exp(jnp.minimum(each.log_evidence - total[..., None], 700))
            posterior = Mixture(law.weights * gains, each.posterior)
            prior_size = jnp.sum(posterior.weights * each.prior_size, -1)
            step = Step(posterior, total, prior_size, each.data_size[..., 0])
        else:
            step = rule(law, *statistics)
        mark: Array
        if raw is None:
            # Chained, so that the hash tells which statistic has which value.
            mark = functools.reduce(lambda h, x: hash_each(x, h), statistics[:hashed], np.uint64(2))
            if getattr(law, "event_ndim", 0):
                mark = hash_each(jnp.arange(mark.shape[-1]), mark).sum(-1)
        else:
            mark = hash_each(raw[0]).sum(-1)
            step = step._replace(log_evidence=step.log_evidence + raw[1])
        return finish(kind, step, not isinstance(law, Flat), mark, before, *more)


def total_of(x: Array) -> Array:
    return on_host(x).sum(-1)
