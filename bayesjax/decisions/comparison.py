"""Posterior probabilities of models, and their ranking by predictive accuracy."""

from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import numpy as np

from ..distributions.families.gamma import Gamma
from ..inference.fit import Fit
from ..inference.summary import Table
from ..numerics.weights import log_sum
from ..tracing.inputs import POSITIVE, Array, checked, is_traced, namespace, on_host
from .validation import Loo, error_of_sum

IMPROPER = (
    "A Bayes factor needs proper priors: an improper one has an arbitrary constant, which the "
    "answer would inherit. Choose a proper prior on the scale of the effect that you expect."
)


def _usable(fits: Mapping[str, Any]) -> Array:
    """1 where the fits passed their checks and saw the same observations; else NaN or an error."""
    marks = [on_host(fit.fingerprint) for fit in fits.values()]
    kinds = {getattr(fit, "is_discrete", None): name for name, fit in fits.items()}
    if True in kinds and False in kinds:
        raise ValueError(
            f"{kinds[True]!r} gives the observations a probability and {kinds[False]!r} a density, "
            "which cannot be compared. Model counts by two discrete laws."
        )
    valid = True
    for name, fit in fits.items():
        ok, own = on_host(getattr(fit, "ok", True)), on_host(fit.fingerprint)
        if not is_traced(ok) and not ok.ndim and not ok:
            raise ValueError(f"The fit {name!r} failed its checks. {' '.join(fit.problems)}")
        for mark in marks:
            same = (own == mark) | (own == 0) | (mark == 0)
            if not is_traced(same) and not same.all():
                raise ValueError(
                    "The fits are to different observations or weights, or one is to raw data and "
                    "another to sufficient statistics, so they cannot be compared."
                )
            valid = valid & same & ok
    return namespace(valid).where(valid, 1.0, np.nan)


def evidences(fits: Mapping[str, Any], shared: Iterable[str]) -> tuple[Array, Array]:
    """The log evidences of comparable fits, on a new first axis, and their errors."""
    shared = {shared} if isinstance(shared, str) else set(shared)
    for name, fit in fits.items():
        if not hasattr(fit, "log_evidence") or not hasattr(fit, "fingerprint"):
            raise TypeError(
                f"{name!r} must be a posterior or an exact update, but is a {type(fit).__name__}."
            )
        improper = set(getattr(fit, "improper", ()))
        if (fit.proper is False and not improper) or improper - shared:
            names = sorted(improper - shared) or "a parameter"
            raise ValueError(f"{IMPROPER} If {names} is a nuisance of every model, see shared=.")
        if fit.proper is not None and shared - improper:
            raise ValueError(
                f"{sorted(shared - improper)} must have an improper prior in {name!r}."
            )
    valid, values = _usable(fits), [on_host(fit.log_evidence) for fit in fits.values()]
    for name, value in zip(fits, values, strict=True):
        if not is_traced(value) and not value.ndim and np.isnan(value):
            raise ValueError(
                f"The fit {name!r} has no evidence. Ask mcmc for it with evidence=True."
            )
    errors = [on_host(getattr(fit, "log_evidence_error", 0.0)) for fit in fits.values()]
    xp = namespace(valid, values, errors)
    both = xp.stack(xp.broadcast_arrays(*(valid * x for x in values + errors)))
    return both[: len(fits)], both[len(fits) :]


class Comparison(eqx.Module):
    """A row for each model. A column, such as `.prob`, has the models on its last axis."""

    values: tuple[Array, ...]
    names: tuple[str, ...] = eqx.field(static=True)
    columns: tuple[str, ...] = eqx.field(static=True)

    def __getattr__(self, column: str) -> Array:
        if column not in self.__dict__.get("columns", ()):
            raise AttributeError(column)
        return self.values[self.columns.index(column)]

    def __getitem__(self, name: str) -> dict[str, Array]:
        """One model's row."""
        index = dict(zip(self.names, range(len(self.names)), strict=True))[name]
        return {key: x[..., index] for key, x in zip(self.columns, self.values, strict=True)}

    def summary(self) -> Table:
        columns = dict(zip(self.columns, map(np.asarray, self.values), strict=True))
        return Table("Comparison of models", list(map(str, self.names)), columns, [])

    def __repr__(self) -> str:
        is_single = not is_traced(self) and self.values[0].ndim == 1
        return repr(self.summary()) if is_single else f"Comparison({', '.join(self.names)})"

    def _repr_html_(self) -> str | None:
        return self.summary()._repr_html_() if self.values[0].ndim == 1 else None


def _by_prediction(fits: Mapping[str, Loo]) -> dict[str, Array]:
    valid, xp = _usable(fits), namespace(dict(fits))
    first, *others = fits.values()
    for other in others:
        is_paired = on_host(other.order) == on_host(first.order)
        if not is_traced(is_paired) and not is_paired:
            raise ValueError(
                "The fits have their rows in different orders, so they cannot be paired for the "
                "error of a gap. Fit every model to the same frame."
            )
        valid = valid * xp.where(is_paired, 1.0, np.nan)
    each = valid * xp.stack([fit.pointwise.reshape(-1) for fit in fits.values()])
    gaps, counts = each - each[xp.argmax(each.sum(1))][None], first.counts.reshape(1, -1)
    errors = [error_of_sum(terms, counts) for terms in (each, gaps)]
    return {"elpd": each.sum(1), "error": errors[0], "gap": gaps.sum(1), "gap_error": errors[1]}


def _by_likelihood(fits: Mapping[str, Fit], nested: bool) -> dict[str, Array]:
    methods, first = {fit.method for fit in fits.values()}, next(iter(fits.values()))
    if methods not in ({"ml"}, {"reml"}):
        raise ValueError(f"AIC compares fits that are all by mle or all by reml, not {methods}.")
    valid = _usable(fits)
    for fit in fits.values() if methods == {"reml"} else ():
        is_alike = on_host(fit.design) == on_host(first.design)
        if not is_traced(is_alike) and not is_alike.all():
            raise ValueError(
                "The REML fits have different fixed effects, so their likelihoods are of different "
                "contrasts of the data. Fit them by mle."
            )
        valid = valid * namespace(is_alike).where(is_alike, 1.0, np.nan)
    xp = namespace(valid, [fit.log_likelihood for fit in fits.values()])
    logs = xp.stack([valid * on_host(fit.log_likelihood) for fit in fits.values()], -1)
    sizes = xp.broadcast_to(np.array([fit.size for fit in fits.values()]), logs.shape)
    aic = 2 * sizes - 2 * logs
    columns = {"parameters": sizes, "log_likelihood": logs, "aic": aic}
    columns["gap"] = aic - aic.min(-1, keepdims=True)
    if not nested:
        return columns
    if (np.diff([fit.size for fit in fits.values()]) <= 0).any():
        raise ValueError("Nested models must be listed from the fewest parameters to the most.")
    statistic = 2 * xp.diff(logs)
    tests = {"statistic": statistic, "p": Gamma(xp.diff(sizes) / 2, 0.5).sf(statistic)}
    return columns | {k: xp.concatenate([np.nan * logs[..., :1], x], -1) for k, x in tests.items()}


def compare(
    fits: Mapping[str, Any],
    *,
    prior: Mapping[str, float] | None = None,
    shared: Iterable[str] = (),
    nested: bool = False,
) -> Comparison:
    """The posterior probability of each model, from fits by any routes, with its error.

    The columns are `log_evidence`, `log_evidence_error`, `prob` and `prob_error`. For results of
    `loo` they are `elpd`, its `error`, the `gap` to the best model, and `gap_error`. For those of
    `mle` or `reml` they are `parameters`, `log_likelihood`, `aic`, and its `gap` to the least.

    Args:
        fits: Posteriors or exact updates by name, which `bayes_factor` would accept.
        prior: The models' prior probabilities or odds; by default equal.
        shared: As for `bayes_factor`.
        nested: For fits of which each is a special case of the next, add the likelihood-ratio
            `statistic` against the one before, and its `p` by χ². For a variance that is 0 in the
            smaller model, that p is about twice too large.
    """
    if not isinstance(fits, Mapping) or len(fits) < 2:
        raise TypeError("compare takes a dict of two or more fits, such as {'a': a, 'b': b}.")
    if all(isinstance(fit, Fit) for fit in fits.values()):
        columns = _by_likelihood(fits, nested)
        return Comparison(tuple(columns.values()), tuple(fits), tuple(columns))
    if nested:
        raise TypeError("nested=True is the likelihood-ratio test, for results of mle or reml.")
    if all(isinstance(fit, Loo) for fit in fits.values()):
        columns = _by_prediction(fits)
        return Comparison(tuple(columns.values()), tuple(fits), tuple(columns))
    if prior is not None and (not isinstance(prior, Mapping) or set(prior) != set(fits)):
        raise ValueError(f"prior must be a dict with a probability for each of {list(fits)}.")
    odds = checked([1.0 if prior is None else prior[name] for name in fits], "prior", POSITIVE)
    values, errors = evidences(fits, shared)
    xp = namespace(values, odds)
    values, errors = xp.moveaxis(values, 0, -1), xp.moveaxis(errors, 0, -1)
    joint = values + xp.broadcast_to(xp.log(odds), values.shape)
    prob = xp.exp(joint - log_sum(joint, -1)[..., None])
    # By the delta method: d prob[i] = prob[i] Σ ([i = j] - prob[j]) d log_evidence[j].
    slopes = xp.broadcast_to(np.eye(len(fits)), (*prob.shape, len(fits))) - prob[..., None, :]
    prob_error = prob * xp.sqrt(((slopes * errors[..., None, :]) ** 2).sum(-1))
    names = "log_evidence", "log_evidence_error", "prob", "prob_error"
    return Comparison((values, errors, prob, prob_error), tuple(fits), names)
