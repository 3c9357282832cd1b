"""A fitted mixed model, and its summary."""

import dataclasses
from typing import Any

import equinox as eqx
import numpy as np
lazy from scipy.special import stdtr

from ...distributions.base import Distribution
from ...distributions.families.real import Normal, StudentT
from ...inference.result import MAX_INTEGRATION_ERROR, Result
from ...inference.summary import Report, Table
from ...numerics.newton import Status
from ...tracing.inputs import Array, UnknownNameError, is_traced, namespace, on_host, suggest
from ..glm import Family
from ..labels import clean
from .estimation import Estimates
from .factors import Factor, Levels, free_name


class Effects(eqx.Module):
    """One factor's group effects. `effects[label]` is a group's row, and NumPy sees the `mean`.

    Attributes:
        mean: The conditional modes, or BLUPs: (groups, terms).
        sd: Their standard deviations, given the fixed effects and the variances.
    """

    mean: Array
    sd: Array
    terms: tuple[str, ...] = eqx.field(static=True)
    levels: Levels = eqx.field(static=True)

    @property
    def labels(self) -> list[Any]:
        return self.levels.labels()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.mean, dtype, copy=copy)

    def __getitem__(self, label: Any) -> Array:
        if (label := clean(label)) not in (labels := self.labels):
            raise UnknownNameError(f"There is no group {label!r}.{suggest(label, labels[:1000])}")
        return self.mean[..., labels.index(label), :]

    def summary(self) -> Table:
        columns = dict(zip(self.terms, np.asarray(self.mean).T, strict=True))
        columns |= {f"{x} sd": sd for x, sd in zip(self.terms, np.asarray(self.sd).T, strict=True)}
        return Table("Group effects", self.labels, columns, [])

    def to_pandas(self) -> Any:
        return self.summary().to_pandas()

    def __repr__(self) -> str:
        is_single = not is_traced(self) and self.mean.ndim == 2
        return repr(self.summary()) if is_single else f"Effects(shape {self.mean.shape})"


@dataclasses.dataclass(frozen=True)
class Description:
    """The static part of a fit."""

    formula: str
    method: str
    family: Family
    rows: int
    names: tuple[str, ...]
    factors: tuple[Factor, ...]
    nodes: int
    coding: str = ""  # of a response of labels


class SearchDiagnostics(eqx.Module):
    """Attributes:
    status: 1 converged, 2 not identified, 3 no finite maximum, 4 stalled, 5 not finite.
    steps: The number of Newton iterations.
    error: For counts, how far the approximate likelihood may move an estimate, in standard errors.
    """

    status: Array
    steps: Array
    error: Array


_CAUSES = frozendict(
    {
        Status.SINGULAR: "The variance components are not identified: two terms describe the same "
        "variation, or a slope hardly varies within its groups. Drop a term.",
        Status.ESCAPING: "The likelihood has no finite maximum: the model fits the response "
        "exactly, or some effects separate it. Drop a term, or use posterior() with proper priors.",
        Status.STALLED: "The search for the maximum did not converge. Simplify the group terms.",
        Status.NOT_FINITE: "The likelihood is not finite: the response is invalid, or has no "
        "spread.",
    }
)


class MixedFit(Result):
    """The estimates of a mixed model. Dicts are by the name of the factor.

    Attributes:
        criterion: -2 times the maximum of the REML or ML log likelihood.
        coef: The fixed effects, in the order of `names`; `coef_cov` is their covariance.
        df: Their Satterthwaite degrees of freedom; infinite for counts.
        residual_sd: The sd of a residual of weight 1; None for counts.
        phi: The correlation of AR(1) residuals one unit of time apart, or None.
        singular: Whether a variance is 0 or a correlation ±1. That is an answer, and `ok`.
    """

    criterion: Array
    coef: Array
    coef_cov: Array
    df: Array
    residual_sd: Array
    phi: Array
    singular: Array
    diagnostics: SearchDiagnostics
    fingerprint: Array
    roots: tuple[Array, ...]
    groups: tuple[Effects, ...]
    about: Description = eqx.field(static=True)
    response: Array = None  # if it was not the model's own; `predict` needs it for the variances

    @classmethod
    def of(cls, found: Estimates, error: Array, mark: Array, about: Description) -> MixedFit:
        xp, is_gaussian = namespace(found), about.family.name == "gaussian"
        has_answer = (found.status != Status.ESCAPING) & (found.status != Status.NOT_FINITE)
        valid = xp.where(has_answer, 1.0, np.nan)
        sds = [xp.sqrt(xp.where(x > 0, x, 1.0)) * (x > 0) for x in found.effect_vars]
        groups = tuple(
            Effects(
                valid * mean.T[: len(factor.levels)],
                valid * sd.T[: len(factor.levels)],
                factor.terms,
                factor.levels,
            )
            for factor, mean, sd in zip(about.factors, found.effects, sds, strict=True)
        )
        return cls(
            (found.status == Status.CONVERGED) & (error < MAX_INTEGRATION_ERROR),
            valid * found.criterion,
            valid * found.coef,
            valid * found.coef_cov,
            valid * found.df,
            valid * found.residual_sd if is_gaussian else None,
            None if found.phi is None else valid * found.phi,
            found.singular,
            SearchDiagnostics(found.status, found.steps, error),
            mark,
            tuple(valid * x for x in found.roots),
            groups,
            about,
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self.about.names

    @property
    def method(self) -> str:
        return self.about.method

    @property
    def params(self) -> dict[str, Array]:
        """Every estimate by name, such as "Days", "sd(Days|Subject)" and "sigma"."""
        found = {name: self.coef[..., i] for i, name in enumerate(self.names)}
        parts = zip(self.about.factors, self.sds.values(), self.correlations.values(), strict=True)
        for factor, sds, correlations in parts:
            found |= {name: sds[..., j] for j, name in enumerate(factor.sd_names)}
            found |= {name: correlations[..., i, j] for (i, j), name in factor.cor_names.items()}
        rest = {"sigma": self.residual_sd, "phi": self.phi}
        return found | {
            free_name(x, found): value for x, value in rest.items() if value is not None
        }

    def __getitem__(self, name: str) -> Distribution:
        """A fixed effect's t distribution, or for counts its normal one: `fit["x"].interval()`."""
        if name not in self.names:
            raise UnknownNameError(f"There is no fixed effect {name!r}.{suggest(name, self.names)}")
        df, coef, se = (x[..., self.names.index(name)] for x in (self.df, self.coef, self.se))
        return Normal(coef, se) if self.residual_sd is None else StudentT(df, coef, se)

    @property
    def se(self) -> Array:
        return namespace(self).diagonal(on_host(self.coef_cov), 0, -2, -1) ** 0.5

    @property
    def log_likelihood(self) -> Array:
        return -self.criterion / 2

    @property
    def aic(self) -> Array:
        """By REML, it compares only fits that have the same fixed effects."""
        return self.criterion + 2 * len(self.params)

    def _by_name(self, items: Any) -> dict[str, Any]:
        return {factor.name: x for factor, x in zip(self.about.factors, items, strict=True)}

    @property
    def effects(self) -> dict[str, Effects]:
        return self._by_name(self.groups)

    @property
    def covariances(self) -> dict[str, Array]:
        """The covariance of a group's effects, with zeros between separate terms."""
        return self._by_name(x @ x.mT for x in map(on_host, self.roots))

    @property
    def sds(self) -> dict[str, Array]:
        xp, variances = namespace(self), ((on_host(x) ** 2).sum(-1) for x in self.roots)
        return self._by_name(xp.sqrt(xp.where(x == 0, 1.0, x)) * (x != 0) for x in variances)

    @property
    def correlations(self) -> dict[str, Array]:
        """NaN beside a variance of zero."""
        pairs = zip(self.covariances.values(), self.sds.values(), strict=True)
        with np.errstate(invalid="ignore"):
            return self._by_name(
                [(x / sd[..., None] / sd[..., None, :]).clip(-1, 1) for x, sd in pairs]
            )

    def _problems(self) -> list[str]:
        if cause := _CAUSES.get(Status(int(self.diagnostics.status))):
            return [cause]
        return [
            f"The approximate likelihood may move an estimate by {self.diagnostics.error:.2g} "
            "standard errors: the groups hold too little information. Raise nodes= if there is "
            "one scalar factor, or else write the model for bj.mcmc."
        ]

    def _variance_table(self) -> Table:
        labels, sds, lines = [], [], []
        for factor in self.about.factors:
            ends = np.cumsum(factor.blocks)
            for j, start in enumerate(np.repeat(ends - factor.blocks, factor.blocks)):
                labels.append(f"{factor.terms[j]} | {factor.name}")
                sds.append(self.sds[factor.name][j])
                lines.append(
                    " ".join(f"{x:.2f}" for x in self.correlations[factor.name][j, start:j])
                )
        if self.residual_sd is not None:
            labels, sds, lines = [*labels, "Residual"], [*sds, self.residual_sd], [*lines, ""]
        columns = {"Variance": np.square(sds), "Std.Dev.": np.array(sds)}
        columns |= {"Corr": np.array(lines)} if any(lines) else {}
        sizes = "".join(f"; {x.name}, {len(x.levels)}" for x in self.about.factors)
        notes = [f"Rows, {self.about.rows}{sizes}"]
        notes += [] if self.phi is None else [f"AR(1) correlation of the residuals: {self.phi:.6g}"]
        return Table("Random effects", labels, columns, notes)

    def summary(self) -> Report:
        """The tables that lme4 prints. Columns such as `summary["Estimate"]` are the last one's."""
        if is_traced(self) or np.ndim(self.ok):
            raise ValueError("summary needs one concrete fit. Call it outside jit and vmap.")
        about, (coef, se, df) = self.about, map(np.asarray, (self.coef, self.se, self.df))
        columns, letter = {"Estimate": coef, "Std. Error": se}, "z"
        kind = f"Mixed model ({', '.join(about.family)}) fit by ML with "
        kind += "Laplace's approximation" if about.nodes == 1 else f"{about.nodes} nodes"
        if self.residual_sd is not None:
            columns["df"], letter, kind = (
                df,
                "t",
                f"Linear mixed model fit by {about.method.upper()}",
            )
        columns |= {
            f"{letter} value": coef / se,
            f"Pr(>|{letter}|)": 2 * stdtr(df, -abs(coef / se)),
        }
        name = "REML criterion" if about.method == "reml" else "-2 log likelihood"
        title = [
            f"{kind}: {self._status()}",
            about.formula,
            about.coding,
            f"{name}: {self.criterion:.4f}",
        ]
        notes = ["The fit is singular: a variance is 0, or a correlation ±1."] * bool(self.singular)
        fixed = Table("Fixed effects", list(self.names), columns, notes + self.problems)
        return Report([*filter(None, title)], [self._variance_table(), fixed])

    def __repr__(self) -> str:
        is_single = not is_traced(self) and not np.ndim(self.ok)
        return repr(self.summary()) if is_single else f"MixedFit({self._status()})"

    def _repr_html_(self) -> str | None:
        return None if np.ndim(self.ok) else self.summary()._repr_html_()
