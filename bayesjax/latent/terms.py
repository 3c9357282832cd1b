"""lme4's group terms: from `(x | g)` in a formula to each factor's codes and columns."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..models.formula import Design, mask_quoted
from ..numerics.inputs import FINITE, Array, UnknownNameError, checked, suggest


class Term(NamedTuple):
    text: str  # left of the bar
    grouping: tuple[str, ...]  # the columns whose combinations are its groups
    correlated: bool


def _split(text: str, separator: str) -> list[str]:
    """Split at the separators that are outside all brackets and quotes."""
    depth, cuts = 0, [-1]
    for i, character in enumerate(mask_quoted(text)):
        depth += (character in "([{") - (character in ")]}")
        if depth < 0:
            break
        cuts += [i] * (depth == 0 and character in separator)
    if depth:
        raise ValueError(f"The formula is malformed: the brackets in {text!r} do not match.")
    return [text[a + 1 : b].strip() for a, b in zip(cuts, [*cuts[1:], None], strict=True)]


def read_grouping(text: str) -> tuple[str, ...]:
    """The columns of `a` or `a:b`."""
    pattern = r"(?:(?:C|factor)\()?(`[^`]+`|[^\W\d][\w.]*)\)?"
    found = [re.fullmatch(pattern, part) for part in _split(text, ":")]
    if not all(found):
        raise ValueError(
            f"The formula is malformed: the groups {text!r} must be a column, a:b or a/b. Put a "
            "name with spaces between backticks."
        )
    return tuple(match[1].strip("`") for match in found if match)


def split_terms(right: str) -> tuple[str, list[Term]]:
    """The fixed part of a right-hand side, and its group terms with `a/b` expanded."""
    fixed, terms = [], []
    for part in _split(right, "+"):
        if "|" not in mask_quoted(part):
            fixed.append(part)
            continue
        part, *removed = _split(part, "-")
        fixed += [f"-{text}" for text in removed]
        sides = _split(part[1:-1], "|") if part[:1] + part[-1:] == "()" else []
        if len(sides) < 2 or sides[1:-1] not in ([], [""]) or not (sides[0] and sides[-1]):
            raise ValueError(
                f"The formula is malformed at {part!r}. Write a group term in brackets, with "
                "something on each side of its bar, as in y ~ x + (1 | g) or (x || g)."
            )
        grouping: tuple[str, ...] = ()
        for nested in _split(sides[-1], "/"):
            grouping = read_grouping(nested) + grouping
            terms.append(Term(sides[0], grouping, len(sides) == 2))
    if not all(fixed):
        raise ValueError(f"The formula is malformed: a + in {right!r} has no term beside it.")
    return " + ".join(fixed).replace("+ -", "-") or "1", terms


def as_labels(column: Any, name: str) -> Any:
    """A column of anything as a pandas Categorical. Numbers and dates are labels too."""
    import narwhals
    import pandas

    if narwhals.dependencies.is_polars_series(column):
        column = column.to_numpy()
    if np.ndim(column) != 1:
        raise ValueError(f"The groups {name!r} must be one column of labels.")
    series = pandas.Series(getattr(column, "array", column), copy=False)
    if isinstance(series.dtype, pandas.CategoricalDtype):
        return series.array
    codes, levels = pandas.factorize(series, sort=True)
    return pandas.Categorical.from_codes(codes, levels, validate=False)


def label_columns(frame: Any, names: Sequence[str]) -> dict[str, Any]:
    """The grouping columns, under names that no formula can use."""
    known = {str(name): name for name in getattr(frame, "columns", frame)}
    for name in set(names) - set(known):
        raise UnknownNameError(f"There is no column {name!r}.{suggest(name, known)}")
    return {f"|{name}": as_labels(frame[known[name]], name) for name in names}


def _used(codes: Array, count: int) -> tuple[Array, Array]:
    """The codes renumbered over the levels that occur, and those levels."""
    if count > 4 * len(codes):
        return np.unique(codes, return_inverse=True)[::-1]
    present = np.bincount(codes, minlength=count) > 0
    return codes if present.all() else (np.cumsum(present) - 1)[codes], np.flatnonzero(present)


def encode_groups(columns: Sequence[Any]) -> tuple[Array, tuple[Array, ...]]:
    """Each row's group among the combinations of some Categoricals; and their labels, by column."""
    codes, count, parts = 0, 1, []
    for column in columns:
        size = len(column.categories)
        codes, kept = _used(codes * size + column.codes.astype(np.int64), count * size)
        parts = [part[kept // size] for part in parts] + [np.asarray(column.categories)[kept % size]]
        count = len(kept)
    return codes, tuple(parts)


class Levels:
    """The labels of a factor's groups, as a static value. For `a:b` they read "label:label"."""

    def __init__(self, parts: tuple[Array, ...]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return len(self.parts[0])

    def __hash__(self) -> int:
        return len(self)

    def __eq__(self, other: object) -> bool:
        theirs = getattr(other, "parts", ())
        return len(theirs) == len(self.parts) and all(map(np.array_equal, self.parts, theirs))

    def labels(self) -> list[Any]:
        columns = [list(x) if x.dtype.kind in "mM" else x.tolist() for x in self.parts]
        return columns[0] if len(columns) == 1 else [":".join(map(str, x)) for x in zip(*columns, strict=True)]

    def find(self, columns: Sequence[Any], name: str) -> Array:
        """The group of each new row, or -1."""
        import pandas

        for part, column in zip(self.parts, columns, strict=True):
            kinds = [pandas.Index(x).inferred_type == "string" for x in (part, np.asarray(column.categories))]
            if kinds[0] != kinds[1]:
                raise TypeError(
                    f"The groups {name!r} were {'text' if kinds[0] else 'not text'} in the fit, as "
                    f"{part[0]!r} is, so {column[0]!r} would count as a new group. Convert it."
                )
        known, given = (pandas.MultiIndex.from_arrays([*map(np.asarray, x)]) for x in (self.parts, columns))
        return known.get_indexer(given)


class Factor(NamedTuple):
    """What names a factor's effects."""

    name: str
    terms: tuple[str, ...]  # of its columns
    blocks: tuple[int, ...]  # how many of them each term has
    levels: Levels


class Grouped(NamedTuple):
    """A factor with its rows."""

    factor: Factor
    codes: Array
    values: Array  # (columns, n)


class Recipe:
    """What turns new rows into a design. It is compared by identity."""

    def __init__(self, formula: str, fixed: Design, arguments: dict[str, Any]) -> None:
        self.formula, self.fixed, self.arguments = formula, fixed, arguments
        self.groups: dict[str, tuple[tuple[str, ...], list[Design | None]]] = {}

    def add(self, terms: Sequence[Term], table: Any) -> list[Grouped]:
        """The factors of some terms. Terms with the same groups share a factor."""
        merged: dict[frozenset[str], list[Term]] = {}
        for term in terms:
            merged.setdefault(frozenset(term.grouping), []).append(term)
        return [self._add_factor(shared, table) for shared in merged.values()]

    def _add_factor(self, terms: Sequence[Term], table: Any) -> Grouped:
        name, designs, names, blocks, values = ":".join(terms[0].grouping), [], [], [], []
        for term in terms:
            design, x = (None, np.ones((len(table), 1))) if term.text == "1" else Design.fit(term.text, table)[:2]
            own = design.names if design else ("Intercept",)
            if not own or set(own) & set(names):
                found = f"{sorted(set(own) & set(names))} twice" if own else "no column"
                raise ValueError(
                    f"The terms for {name!r} have {found}. A term includes an intercept unless it "
                    "begins with 0, as in (1 | g) + (0 + x | g)."
                )
            designs, names, values = [*designs, design], [*names, *own], [*values, x.T]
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


def from_arrays(groups: Mapping[str, Any]) -> list[Grouped]:
    """Factors from `{name: labels}` for intercepts, or `{name: (labels, columns)}`."""
    if not isinstance(groups, Mapping):
        raise TypeError("groups must be a dict such as {'g': labels} or {'g': (labels, columns)}.")
    found = []
    for name, entry in groups.items():
        has_columns = isinstance(entry, tuple) and len(entry) == 2 and np.ndim(entry[0]) == 1
        labels = as_labels(entry[0] if has_columns else entry, name)
        if (labels.codes < 0).any():
            raise ValueError(f"The groups {name!r} have a missing label in row {labels.codes.argmin()}.")
        z = np.asarray(checked(entry[1], f"The columns of {name!r}", FINITE)) if has_columns else np.ones(len(labels))
        if len(z) != len(labels) or z.ndim > 2:
            raise ValueError(f"{name!r} has {len(labels)} labels, but columns of shape {z.shape}.")
        z, (codes, parts) = z.reshape(len(z), -1).T, encode_groups([labels])
        terms = tuple(f"z{j}" for j in range(len(z))) if has_columns else ("Intercept",)
        found.append(Grouped(Factor(str(name), terms, (len(z),), Levels(parts)), codes, z))
    return found
