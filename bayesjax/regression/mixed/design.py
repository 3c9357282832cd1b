"""A mixed model's design, checked and put on scales that make the fit blind to units."""

from collections.abc import Sequence

import equinox as eqx
import numpy as np
lazy from scipy.linalg import block_diag

from ...numerics.linalg.blocks import matmul
from ...tracing.inputs import Array
from ..design import independent_root
from ..series.times import common_step
from .factors import Factor, Grouped, NewRows
from .gaussian import Reduction, Serial
from .structure import Structure, arrange, build
from .variances import Blocks


def _standardise(rows: Array, names: Sequence[str], length: float) -> tuple[Array, Array]:
    """Orthogonal rows of some length with the same span, and what takes their coefficients back."""
    if not len(rows):
        return rows, np.eye(0)
    root = independent_root(rows.T, tuple(names))
    back = length * np.linalg.inv(root * np.sign(np.diagonal(root))[:, None])
    return back.T @ rows, back


def _standardise_factor(grouped: Grouped, scale: Array) -> tuple[Array, Array]:
    factor, values = grouped.factor, grouped.values if scale is None else grouped.values * scale
    ends, length = np.cumsum(factor.blocks), np.sqrt(len(factor.levels))
    parts = [
        _standardise(values[a:b], [f"{x} | {factor.name}" for x in factor.terms[a:b]], length)
        for a, b in zip(ends - factor.blocks, ends, strict=True)
    ]
    rows, backs = zip(*parts, strict=True)
    return np.concatenate(rows) if len(rows) > 1 else rows[0], block_diag(*backs)


def order_in_time(codes: Array, times: Array) -> Serial:
    """AR(1) residuals within groups, at some times."""
    order = np.lexsort([times, codes])
    follows = codes[order][1:] == codes[order][:-1]
    later, earlier = order[1:][follows], order[:-1][follows]
    if not len(later):
        raise ValueError("AR(1) residuals need a group with more than one row.")
    steps = times[later] - times[earlier]
    if not steps.all():
        i = steps.argmin()
        raise ValueError(f"Rows {earlier[i]} and {later[i]} have the same group and the same time.")
    previous, gaps, step = np.arange(len(codes)), np.zeros(len(codes)), common_step(steps)
    previous[later], unit = earlier, step or np.median(steps)
    gaps[later] = np.round(steps / unit) if step else steps / unit
    return Serial(previous, gaps, np.float64(unit), step is not None)


class MixedDesign(eqx.Module):
    """Rows are multiplied by `scale`, the root of their weights, and held on the last axis.

    X is orthonormal, and each term of Z has ZᵀZ = I in the average group. `x_back` and `z_back`
    take their coefficients back to the user's columns. Factors are in the order of `arrange`.
    """

    x: Array
    z: Structure
    x_back: Array
    z_back: tuple[Array, ...]
    z_forth: tuple[Array, ...]  # their inverses
    values: tuple[Array, ...]
    codes: tuple[Array, ...]
    offset: Array
    scale: Array
    serial: Serial | None
    reduction: Reduction | None
    names: tuple[str, ...] = eqx.field(static=True)
    factors: tuple[Factor, ...] = eqx.field(static=True)

    def __init__(
        self,
        x: Array,
        names: tuple[str, ...],
        groups: Sequence[Grouped],
        offset: Array,
        weights: Array,
        serial: Serial | None,
        is_gaussian: bool,
    ) -> None:
        _check_sizes(len(x), x.shape[1], groups, serial, is_gaussian)
        self.names, self.offset, self.serial = names, offset, serial
        self.scale = scale = None if weights is None else np.sqrt(weights)
        self.x, self.x_back = _standardise(x.T if scale is None else x.T * scale, names, 1.0)
        previous = serial and serial.previous
        sizes = [(len(each.values), len(each.factor.levels)) for each in groups]
        order, depth = arrange([each.codes for each in groups], sizes, previous)
        self.factors, self.codes = (tuple(groups[k][i] for k in order) for i in range(2))
        parts = [_standardise_factor(groups[k], scale) for k in order]
        self.values, self.z_back = (tuple(part[i] for part in parts) for i in range(2))
        self.z_forth = tuple(map(np.linalg.inv, self.z_back))
        self.z = build(self.values, self.codes, [sizes[k][1] for k in order], depth, previous)
        self.reduction = None
        if is_gaussian and serial is None:
            self.reduction, rotation = Reduction.of(self.z, self.x)
            self.x, self.x_back = rotation.T @ self.x, self.x_back @ rotation

    @property
    def blocks(self) -> Blocks:
        return tuple(factor.blocks for factor in self.factors)

    @property
    def rows(self) -> int:
        return self.x.shape[1]

    def relative(self, roots: Sequence[Array], sigma: Array) -> list[Array]:
        """Each Λ, from roots of the covariances in the user's units."""
        pairs = zip(self.z_forth, roots, strict=True)
        return [matmul(forth, root) / (1.0 if sigma is None else sigma) for forth, root in pairs]

    def own_rows(self, trials: Array) -> NewRows:
        """The rows of the fit, in the user's units again."""
        scale = 1.0 if self.scale is None else self.scale
        parts = zip(self.factors, self.codes, self.z_forth, self.values, strict=True)
        groups = [Grouped(factor, codes, forth.T @ z / scale) for factor, codes, forth, z in parts]
        x = np.linalg.solve(self.x_back.T, self.x / scale).T
        return NewRows(x, groups, 0.0 if self.offset is None else self.offset, scale**2, trials)

    def weigh(self, y: Array) -> Array:
        """A response less its offset, on the scale of the rows."""
        y = y if self.offset is None else y - self.offset
        return y if self.scale is None else y * self.scale

    def unweigh(self, y: Array) -> Array:
        y = y if self.scale is None else y / self.scale
        return y if self.offset is None else y + self.offset


def _check_sizes(
    rows: int, columns: int, groups: Sequence[Grouped], serial: Serial | None, is_gaussian: bool
) -> None:
    if not groups and serial is None:
        raise ValueError("The model has no group term, such as (1 | g). Add one, or use bj.glm.")
    for factor, codes, _ in groups:
        if len(codes) != rows:
            raise ValueError(f"{factor.name!r} has {len(codes)} labels, for {rows} rows.")
        if len(factor.levels) < 2:
            raise ValueError(f"The factor {factor.name!r} has one level, so it has no variance.")
        if len(factor.levels) == rows and is_gaussian and serial is None:
            raise ValueError(
                f"The factor {factor.name!r} has one row per level, so its variance cannot be told "
                "from the residual's. Drop it."
            )
    if is_gaussian and rows < columns + 2:
        raise ValueError(f"{rows} rows are too few for {columns} coefficients and the variances.")
