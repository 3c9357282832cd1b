"""The left side of a formula, and what else a fit takes for each row: trials, offset, weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..tracing.inputs import Array, UnknownNameError
from .columns import Column
from .design import as_labels, require_finite
from .expressions import Expression, as_matrix
from .frames import Frame, Table, read_table


class Response:
    """Attributes:
    values: One column, or successes and failures. Of two labels, the second counts as 1.
    coding: For labels, a sentence that says which that is.
    """

    def __init__(self, text: str, table: Table) -> None:
        self.text, self.expression = text, Expression(text, table.columns, text in table.columns)
        value, self.coding = self.expression.evaluate(table), ""
        if (labels := as_labels(self.expression, value, table)) is None:
            self.values = as_matrix(value).astype(float)
            require_finite(self.values, [text] * self.values.shape[1])
            return
        if len(labels.categories) > 2:
            labels = labels.remove_unused_categories()
        if len(levels := labels.categories.tolist()) != 2:
            raise TypeError(
                f"The response {text!r} must hold numbers or two labels, but has {len(levels)}: "
                f"{', '.join(map(repr, levels[:5]))}{', ...' * (len(levels) > 5)}."
            )
        self.values = np.where(labels.codes < 0, np.nan, labels.codes)[:, None]
        self.coding = (
            f"The response {text} is 1 (success) for {levels[1]!r}, and 0 for {levels[0]!r}."
        )


def _trials_of(counts: Expression, frame: Frame) -> Array:
    """Successes plus failures at new rows, or None. In cbind(s, n - s) that needs no `s`."""
    names = [x for x in counts.names if x in frame and not frame[x].missing.any()]
    known, totals = read_table(frame, names, {}), []
    for guess in (0.0, 1.0):
        filler = Column(np.full(len(known), guess), np.zeros(len(known), bool), "number")
        columns = dict.fromkeys(counts.names, filler) | known.columns
        table = Table(columns, {}, known.rows, known.available)
        totals.append(as_matrix(counts.evaluate(table)).sum(1))
    return totals[0] if np.allclose(totals[0], totals[1], rtol=1e-12) else None


class RowArguments:
    """The trials, offset and weights of a fit, and where new rows have theirs."""

    def __init__(self, given: Mapping[str, Any], table: Table, response: Response) -> None:
        values = {name: table.arguments[name] for name, x in given.items() if x is not None}
        # A column of the fit's own frame that merely has an argument's name is not that argument.
        self._columns = {name: None if name in table.available else name for name in given}
        self._columns |= {name: name for name in values if np.ndim(given[name])}
        self._columns |= {name: x for name, x in given.items() if isinstance(x, str)}
        self._counts = response.expression if response.values.shape[1] == 2 else None
        if self._counts:
            values["trials"] = response.values.sum(1)
        self._constants = dict.fromkeys(set(given) - set(values))
        self._constants |= {name: x[0] for name, x in values.items() if np.ptp(x) == 0}

    def _at(self, frame: Frame, name: str) -> Any:
        column, counts = self._columns[name], self._counts if name == "trials" else None
        if column is not None and column in frame:
            return column
        if counts and (trials := _trials_of(counts, frame)) is not None:
            return trials
        if name in self._constants:
            return self._constants[name]
        source = f"the columns of {counts.text}" if counts else f"them as {column!r}"
        raise UnknownNameError(
            f"The {name} varied in the fit, so new rows need theirs too: give {source}."
            + " For probabilities, give each row one trial." * (name == "trials")
        )

    def read(self, frame: Frame, names: Iterable[str], unused: Iterable[str] = ()) -> Table:
        """The named columns of new rows, with each argument but the `unused` ones."""
        arguments = {name: self._at(frame, name) for name in self._columns if name not in unused}
        return read_table(frame, names, arguments)
