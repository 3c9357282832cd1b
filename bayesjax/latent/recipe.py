"""What turns rows of a frame, or arrays, into a mixed model's columns and codes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..models.formula import (
    Design,
    argument_column,
    as_rows,
    named_columns,
    new_arguments,
    read_columns,
)
from ..numerics.inputs import COUNT, FINITE, POSITIVE, checked
from .factors import Factor, Grouped, Levels, NewRows, as_labels, encode_groups, label_columns
from .syntax import Term


class Recipe:
    """What turns new rows into a design. It is compared by identity."""

    def __init__(self, formula: str, fixed: Design | None, arguments: dict[str, Any]) -> None:
        self.formula, self.fixed, self.arguments = formula, fixed, arguments
        self.groups: dict[str, tuple[tuple[str, ...], list[Design | None]]] = {}

    def add(self, terms: Sequence[Term], table: Any) -> list[Grouped]:
        """The factors of some terms. Terms with the same groups share a factor."""
        merged: dict[frozenset[str], list[Term]] = {}
        for term in terms:
            merged.setdefault(frozenset(term.grouping), []).append(term)
        return [self._add_factor(shared, table) for shared in merged.values()]

    def _add_factor(self, terms: Sequence[Term], table: Any) -> Grouped:
        name, designs, blocks, values = ":".join(terms[0].grouping), [], [], []
        names: list[str] = []
        for term in terms:
            design, x = (
                (None, np.ones((len(table), 1)))
                if term.text == "1"
                else Design.fit(term.text, table)[:2]
            )
            own = design.names if design else ("Intercept",)
            if not own or set(own) & set(names):
                found = f"{sorted(set(own) & set(names))} twice" if own else "no column"
                raise ValueError(
                    f"The terms for {name!r} have {found}. A term includes an intercept unless it "
                    "begins with 0, as in (1 | g) + (0 + x | g)."
                )
            designs.append(design)
            names.extend(own)
            values.append(x.T)
            blocks += [len(own)] if term.correlated else [1] * len(own)
        self.groups[name] = terms[0].grouping, designs
        codes, parts = encode_groups([table[f"|{x}"].array for x in terms[0].grouping])
        factor = Factor(name, tuple(names), tuple(blocks), Levels(parts))
        return Grouped(factor, codes, np.concatenate(values))

    def apply(self, factor: Factor, table: Any) -> Grouped:
        """A factor at new rows. Without its columns of labels, every group is new."""
        grouping, designs = self.groups[factor.name]
        values = [x.apply(table)[0].T if x else np.ones((1, len(table))) for x in designs]
        codes = np.full(len(table), -1)
        if all(f"|{x}" in table for x in grouping):
            codes = factor.levels.find([table[f"|{x}"].array for x in grouping], factor.name)
        return Grouped(factor, codes, np.concatenate(values))

    def read(self, frame: Any, factors: Sequence[Factor]) -> NewRows:
        """New rows. Without their columns of trials and weights, each has 1."""
        if self.fixed is None:
            return _recode(read_arrays(*frame), factors)
        frame = as_rows(frame)
        known = {str(name) for name in getattr(frame, "columns", frame)}
        names = {x for grouping, _ in self.groups.values() for x in grouping if x in known}
        texts = [
            self.fixed.text,
            *(x.text for _, designs in self.groups.values() for x in designs if x),
        ]
        extra = named_columns(frame, **new_arguments(frame, self.arguments)) | label_columns(
            frame, [*names]
        )
        x, offset = self.fixed.apply(table := read_columns(frame, texts, "error", extra))
        trials = argument_column(table, "trials", None)
        return NewRows(
            x,
            [self.apply(factor, table) for factor in factors],
            checked(offset + argument_column(table, "offset", 0.0), "The offset", FINITE),
            checked(argument_column(table, "weights", 1.0), "weights", POSITIVE),
            None if trials is None else checked(trials, "trials", COUNT),
        )


def _recode(rows: NewRows, factors: Sequence[Factor]) -> NewRows:
    """Rows from arrays, with the codes of a fit."""
    given, groups = {each.factor.name: each for each in rows.groups}, []
    for factor in factors:
        own = given.get(factor.name)
        if own is None or own.values.shape != (len(factor.terms), len(rows.x)):
            raise ValueError(
                f"groups needs {factor.name!r} as in the fit, with a label for each row."
            )
        labels = as_labels(own.factor.levels.parts[0][own.codes], factor.name)
        groups.append(Grouped(factor, factor.levels.find([labels], factor.name), own.values))
    return rows._replace(groups=groups)


def read_arrays(x: Any, groups: Mapping[str, Any]) -> NewRows:
    """Rows with factors from `{name: labels}` for intercepts, or `{name: (labels, columns)}`."""
    if not isinstance(groups, Mapping):
        raise TypeError("groups must be a dict such as {'g': labels} or {'g': (labels, columns)}.")
    found = []
    for name, entry in groups.items():
        has_columns = isinstance(entry, tuple) and len(entry) == 2 and np.ndim(entry[0]) == 1
        labels = as_labels(entry[0] if has_columns else entry, name)
        if (labels.codes < 0).any():
            raise ValueError(
                f"The groups {name!r} have a missing label in row {labels.codes.argmin()}."
            )
        z = (
            np.asarray(checked(entry[1], f"The columns of {name!r}", FINITE))
            if has_columns
            else np.ones(len(labels))
        )
        if len(z) != len(labels) or z.ndim > 2:
            raise ValueError(f"{name!r} has {len(labels)} labels, but columns of shape {z.shape}.")
        z, (codes, parts) = z.reshape(len(z), -1).T, encode_groups([labels])
        terms = tuple(f"z{j}" for j in range(len(z))) if has_columns else ("Intercept",)
        found.append(Grouped(Factor(str(name), terms, (len(z),), Levels(parts)), codes, z))
    if (x := np.asarray(checked(x, "x", FINITE))).ndim not in (1, 2):
        raise ValueError(
            f"x must be a matrix with a row for each observation, not of shape {x.shape}."
        )
    return NewRows(x.reshape(len(x), -1), found)
