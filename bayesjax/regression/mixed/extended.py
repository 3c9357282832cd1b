"""A posterior of hyperparameters, extended by what was integrated out of it."""

from typing import Any

import equinox as eqx

from ...distributions.base import Distribution
from ...inference.posterior import Posterior
from ...inference.weighted import WeightedPosterior
from ...models.binding import Layout
from ...tracing.inputs import Array, on_host
from .factors import Factor


class ExtendedPosterior(WeightedPosterior):
    """A joint draw for each draw of `inner`, whose route, checks and evidence it reports."""

    inner: Posterior
    accurate: Array  # whether the likelihood behind `inner` passed its own check
    factors: tuple[Factor, ...] = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        inner: Posterior,
        layout: Layout,
        values: Array,
        flat: tuple[str, ...],
        mark: Array,
        accurate: Array,
        factors: tuple[Factor, ...],
        is_discrete: bool,
        notes: tuple[str, ...],
    ) -> ExtendedPosterior:
        """`flat` names what was integrated out under an improper prior."""
        improper = (*flat, *inner.improper)
        return cls(
            ok=inner.ok & accurate,
            diagnostics=inner.diagnostics,
            log_evidence=inner.log_evidence,
            log_evidence_error=inner.log_evidence_error,
            fingerprint=mark,
            proper=not improper,
            is_discrete=is_discrete,
            notes=notes,
            method=inner.method,
            layout=layout,
            improper=improper,
            reason=inner.reason,
            points=values,
            masses=inner._thinned(None)[1],
            inner=inner,
            accurate=accurate,
            factors=factors,
        )

    def _labels(self) -> list[str]:
        """The effects, which come last, by their groups and terms."""
        named = [
            f"{x.name}[{label}, {term}]"
            for x in self.factors
            for label in x.levels.labels()
            for term in x.terms
        ]
        return [*self.layout.labels()[: self.layout.size - len(named)], *named]

    def _coordinates(self) -> dict[str, dict[str, list[Any]]]:
        names = self.names[len(self.names) - len(self.factors) :]
        return {
            name: {f"{name}_group": x.levels.labels(), f"{name}_term": list(x.terms)}
            for name, x in zip(names, self.factors, strict=True)
        }

    def _chains(self) -> Array:
        return on_host(self.points).reshape(*self.inner._chains().shape[:2], self.layout.size)

    def _weights(self) -> Array:
        return self.inner._weights()

    def _marginal(self, name: str) -> Distribution:
        return self.inner._marginal(name) if name in self.inner.names else self._from_draws(name)

    def _groups(self) -> dict[str, Any]:
        return self.inner._groups()

    def _describe(self) -> str:
        return self.inner._describe()

    def _problems(self) -> list[str]:
        rough = "The approximate likelihood is too rough for these data: see the problems of fit()."
        return self.inner.problems + [rough] * (not self.accurate)
