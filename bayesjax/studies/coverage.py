"""How credible regions and Bayes estimates behave over repeated samples."""

import itertools
import operator
from collections.abc import Callable, Mapping
from statistics import NormalDist
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
lazy import pandas

from ..distributions.base import Distribution
from ..inference.infer import infer
from ..inference.summary import Table, side_by_side
from ..models.binding import flatten
from ..models.model import Model
from ..numerics.linalg.dense import cholesky, solve_lower
from ..tracing.inputs import MASS, Array, as_key, as_size, checked, refuse_too_many
from .experiments import UNIDENTIFIED, Conjugate, Modelled, as_sizes, escalating_study
from .results import Study, Tabled, Tally

_KINDS = "coverage", "width", "risk"


class Coverage(Tabled):
    """Frequentist properties. Each array is (truths, sizes), and then a `Model`'s entries.

    Attributes:
        coverage: By region, "wald" and "hpd" or "interval": how often it holds the truth.
        width: The mean width of each.
        risk: By estimator, "mle" and those of the posterior: the mean loss.
        mcse: The standard errors of those three, as in `mcse["coverage"]["wald"]`.
        failures: How many replicates were left out because a fit was not `ok`.
        no_wald: The share whose MLE was on a boundary. Its Wald interval is then a single point.
    """

    truth: Array
    sizes: Array
    mass: float
    coverage: dict[str, Array]
    width: dict[str, Array]
    risk: dict[str, Array]
    mcse: dict[str, dict[str, Array]]
    failures: Array
    no_wald: Array
    labels: tuple[str, ...] = eqx.field(static=True)

    def _columns(self, errors: bool) -> dict[str, Array]:
        count = max(len(self.labels), 1)
        which, size, entry = np.indices((len(self.truth), len(self.sizes), count)).reshape(3, -1)
        columns = {"parameter": np.array(self.labels)[entry]} if self.labels else {}
        columns |= {"truth": self.truth.reshape(-1, count)[which, entry], "n": self.sizes[size]}
        for kind in _KINDS:
            for name, values in getattr(self, kind).items():
                columns[f"{name} {kind}"] = values.ravel()
                columns |= {f"{name} {kind} mcse": self.mcse[kind][name].ravel()} if errors else {}
        columns["no_wald"] = self.no_wald[which, size]
        return columns | {"failures": self.failures[which, size]}

    def to_pandas(self) -> Any:
        """A row for each truth, size and parameter, with the errors."""
        return pandas.DataFrame(self._columns(errors=True))

    def summary(self) -> Table:
        columns, worst = self._columns(errors=False), np.max([*self.mcse["coverage"].values()])
        labels = list(columns.pop("parameter", [""] * len(columns["n"])))
        title = (
            f"Coverage of {100 * self.mass:g}% regions, to within ±{worst:.1g}: {self._status()}"
        )
        return Table(title, labels, columns, self.problems, digits=3)

    def _problems(self) -> list[str]:
        return [f"{self.failures.sum():,} fits failed, and the means leave them out.", UNIDENTIFIED]


def coverage(
    key: Array,
    model: Any,
    data: Any = None,
    *,
    truth: Any,
    sizes: Any,
    prior: Any = None,
    sd: Any = None,
    mass: float = 0.95,
    region: Literal["hpd", "interval"] = "hpd",
    estimators: Mapping[str, Callable[[Distribution], Array]] | None = None,
    loss: Callable[[Array, Array], Array] = lambda value, estimate: (estimate - value) ** 2,
    replicates: int = 1000,
    route: Callable[..., Any] = infer,
    progress: bool = True,
) -> Coverage:
    """The coverage and width of credible regions beside Wald's, and the risk of estimators.

    Args:
        model: A `Model`, or a family, as for `asymptotic_normality`; so too `prior` and `sd`.
        data: A `Model`'s inputs, or a function from a key to them. Size n uses the first n rows.
        truth: One or a list of true values: numbers for a family, and dicts for a `Model`.
        estimators: Functions of a marginal posterior, by name; by default its mean.
        loss: Of the true value and an estimate, elementwise; by default their squared difference.
        route: For a `Model`, `bj.infer` or another route, or any `(key, model, data) -> Posterior`.
    """
    key, sizes, mass = as_key(key), as_sizes(sizes), float(checked(mass, "mass", MASS))
    replicates, score = as_size(replicates, "replicates", 2), NormalDist().inv_cdf((1 + mass) / 2)
    estimators = {"mean": lambda law: law.mean()} if estimators is None else dict(estimators)
    if region not in ("hpd", "interval"):
        raise ValueError(f"region must be 'hpd' or 'interval', but is {region!r}.")

    def judge(law: Distribution, value: Array, mle: Array, error: Array) -> dict[str, Any]:
        found = getattr(law, region)(mass)
        estimates = {name: estimate(law) for name, estimate in estimators.items()} | {"mle": mle}
        return {
            "coverage": {region: found.contains(value), "wald": abs(mle - value) <= score * error},
            "width": {region: found.width, "wald": 2 * score * error},
            "risk": {name: loss(value, x) for name, x in estimates.items()},
        }

    if isinstance(model, Model):
        case = Modelled(model, data, int(sizes.max()))
        truths = np.stack(
            [case.checked_truth(x) for x in ([truth] if isinstance(truth, Mapping) else truth)]
        )
        done = _modelled(key, case, truths, sizes, judge, route, replicates, progress)
        truths, labels = truths[:, case.kept], tuple(case.labels)
    else:
        family, labels = Conjugate(model, prior, sd), ()
        truths = np.ravel(checked(truth, "truth", family.family.parameter))
        done = _conjugate(key, family, truths, sizes, judge, replicates)
    means, errors = done.mean, {kind: dict(done.mcse[kind]) for kind in _KINDS}
    return Coverage(
        done.ok,
        truths,
        sizes,
        mass,
        means["coverage"],
        means["width"],
        means["risk"],
        errors,
        done.failures,
        means["no_wald"],
        labels,
    )._warn()


def _conjugate(
    key: Array, case: Conjugate, truths: Array, sizes: Array, judge: Any, replicates: int
) -> Study:
    """Counts repeat, so each distinct statistic is analysed once."""

    refuse_too_many(replicates, 16, "coverage")
    rows, counts = [], []
    for setting, (value, n) in enumerate(itertools.product(truths, sizes)):
        distinct, count = np.unique(
            case.simulate(key, setting, value, n, replicates), return_counts=True
        )
        rows.append(np.broadcast_arrays(value, n, distinct))
        counts.append(count)
        refuse_too_many(sum(map(len, counts)), 16, "coverage")
    value, n, statistic = np.concatenate(rows, 1)
    error = case.error(mle := case.family.mle(statistic, n), n)
    found = jax.device_get(judge(case.posterior(statistic, n), value, mle, error)) | {
        "no_wald": error == 0
    }
    failed = np.isnan(side_by_side(found, len(n))).any(1)
    tally, start = Tally(jax.tree.map(operator.itemgetter(0), found), len(counts)), 0
    for setting, count in enumerate(counts):
        places, start = start + np.repeat(np.arange(len(count)), count), start + len(count)
        tally.add(setting, jax.tree.map(operator.itemgetter(places), found), failed[places])
    return Study(~tally.failures.any(), tally, {"truth": truths, "n": sizes}, None, replicates)


def _modelled(
    key: Array,
    case: Modelled,
    truths: Array,
    sizes: Array,
    judge: Any,
    route: Any,
    replicates: int,
    progress: bool,
) -> Study:
    def analysis(route: Any, key: Array, truth: Array, n: Array) -> dict[str, Any]:
        data = case.simulate(key, truth)
        post = route(jax.random.fold_in(key, 2), model := case.first(n, data), data)
        best = case.maximum(model, data)
        errors = jnp.linalg.norm(
            solve_lower(cholesky(best.information), jnp.eye(len(case.kept))), axis=0
        )
        errors = jnp.zeros(len(truth)).at[case.kept].set(jnp.where(best.ok, errors, 0.0))
        parts = map(case.layout.split, (truth, case.restore(best.point), errors))
        each = map(
            judge, (post[name] for name in post.names), *(x.values() for x in parts), strict=True
        )
        found = jax.tree.map(lambda *x: flatten(x)[case.kept], *each)
        return found | {"no_wald": ~best.ok, "ok": post.ok & (best.ok | best.on_boundary)}

    options = {"over": {"truth": truths, "n": sizes}, "keep": False, "progress": progress}
    return escalating_study(key, analysis, route, len(case.kept), replicates, **options)
