"""What turns rows of a frame, or arrays, into a mixed model's columns and codes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...tracing.inputs import COUNT, FINITE, POSITIVE, Array, UnknownNameError, checked
from ..columns import Column, read_column
from ..design import Design
from ..frames import Frame, Table, no_column
from ..functions import check_size
from ..response import RowArguments
from .factors import Factor, Grouped, Levels, NewRows, encode_groups, group_labels
from .syntax import Term, declared_groups

# A factor's covariance matrix has about half the square of this many parameters.
MAX_TERMS = 32


class Recipe:
    """What turns new rows into a design. It is compared by identity.

    A model that was made from arrays has no formula and no `fixed` terms.
    """

    def __init__(
        self, formula: str, fixed: Design | None, arguments: RowArguments, coding: str
    ) -> None:
        self.formula, self.fixed, self.arguments, self.coding = formula, fixed, arguments, coding
        self.groups: dict[str, tuple[tuple[str, ...], list[Design | None]]] = {}
        self.declared = declared_groups(formula)

    def add(self, terms: Sequence[Term], table: Table) -> list[Grouped]:
        """The factors of some terms. Terms with the same groups share a factor."""
        merged: dict[frozenset[str], list[Term]] = {}
        for term in terms:
            merged.setdefault(frozenset(term.grouping), []).append(term)
        return [self._add_factor(shared, table) for shared in merged.values()]

    def _add_factor(self, terms: Sequence[Term], table: Table) -> Grouped:
        name, designs, blocks, values = ":".join(terms[0].grouping), [], [], []
        names: list[str] = []
        for term in terms:
            design = None if term.text == "1" else Design(term.text, table)
            x = design.fit(table, MAX_TERMS)[0] if design else np.ones((len(table), 1))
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
        labels = [group_labels(table[x], x, self.declared) for x in terms[0].grouping]
        codes, parts = encode_groups(labels)
        factor = Factor(name, tuple(names), tuple(blocks), Levels(parts))
        return Grouped(factor, codes, np.concatenate(values))

    def _group(self, factor: Factor, table: Table) -> Grouped:
        """A factor at new rows."""
        grouping, designs = self.groups[factor.name]
        for name in (x for x in grouping if x not in table.columns):
            raise UnknownNameError(
                f"{no_column(name, table.available)} For a new group, give that column a label "
                f"that the fit did not see, as in {{{name!r}: 'new'}}."
            )
        values = [x.apply(table)[0].T if x else np.ones((1, len(table))) for x in designs]
        codes = factor.levels.find({x: table[x] for x in grouping}, self.declared)
        return Grouped(factor, codes, np.concatenate(values))

    def read(self, frame: Any, factors: Sequence[Factor], mean: bool) -> NewRows:
        """New rows. Their `mean` does not depend on their weights."""
        unused = ["weights"] if mean else []
        if self.fixed is None:
            x, groups, *rest = frame
            x, offset = read_matrix(x), 0.0
            grouped = [_recode(factor, groups, len(x)) for factor in factors]
            frame = Frame.of_new_rows({"": np.arange(len(x)), **dict(*rest)})
            table = self.arguments.read(frame, [""], unused)
        else:
            names = set(self.fixed.columns)
            for grouping, designs in self.groups.values():
                names.update(grouping, *(design.columns for design in designs if design))
            table = self.arguments.read(Frame.of_new_rows(frame), names, unused)
            x, offset = self.fixed.apply(table)
            grouped = [self._group(factor, table) for factor in factors]
        trials = table.arguments.get("trials")
        return NewRows(
            x,
            grouped,
            checked(offset + table.arguments.get("offset", 0.0), "The offset", FINITE),
            checked(table.arguments.get("weights", 1.0), "weights", POSITIVE),
            None if trials is None else checked(trials, "trials", COUNT),
        )


def _recode(factor: Factor, groups: Mapping[str, Any], rows: int) -> Grouped:
    """A factor at new rows that are given as arrays."""
    entries = {str(name): entry for name, entry in groups.items()}
    if factor.name in entries:
        labels, z, _ = read_entry(factor.name, entries[factor.name])
        if z.shape == (len(factor.terms), rows):
            return Grouped(factor, factor.levels.find({factor.name: labels}), z)
    raise ValueError(f"groups needs {factor.name!r} as in the fit, with a label for each row.")


def read_entry(name: str, entry: Any) -> tuple[Column, Array, tuple[str, ...]]:
    """The labels, (terms, rows) of values and the terms' names, from `labels` or `(labels, z)`."""
    has_columns = isinstance(entry, tuple) and len(entry) == 2 and np.ndim(entry[0]) == 1
    labels = read_column(entry[0] if has_columns else entry, name)
    rows = len(labels.missing)
    if not has_columns:
        return labels, np.ones((1, rows)), ("Intercept",)
    z = np.asarray(checked(entry[1], f"The columns of {name!r}", FINITE))
    if len(z) != rows or z.ndim > 2:
        raise ValueError(f"{name!r} has {rows} labels, but columns of shape {z.shape}.")
    z = z.reshape(rows, -1).T
    check_size(repr(name), len(z), rows, MAX_TERMS)
    return labels, z, tuple(f"z{j}" for j in range(len(z)))


def read_matrix(x: Any) -> Array:
    if (x := np.asarray(checked(x, "x", FINITE))).ndim not in (1, 2):
        raise ValueError(
            f"x must be a matrix with a row for each observation, not of shape {x.shape}."
        )
    return x.reshape(len(x), -1)
