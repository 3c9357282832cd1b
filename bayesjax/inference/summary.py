"""The table that `Posterior.summary` returns."""

import dataclasses
import html
from typing import Any

import jax
import numpy as np
lazy import pandas

from ..models.binding import Layout

_MAX_ROWS = 60


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """Labelled rows that print as text or HTML. `table["mean"]` is a column as an array."""

    title: str
    labels: list[Any]
    columns: dict[str, np.ndarray]
    notes: list[str]
    digits: int = 6

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column]

    def to_pandas(self) -> Any:
        return pandas.DataFrame(self.columns, index=self.labels)

    def _cell(self, column: str, row: int) -> str:
        value, digits = (
            self.columns[column][row],
            2 if column.endswith(("error", "mcse", "|)")) else self.digits,
        )
        return str(value) if isinstance(value, str | np.integer) else f"{value:.{digits}g}"

    def _rows(self) -> list[list[str]]:
        count, half = len(self.labels), _MAX_ROWS // 2 - 5
        shown = range(count) if count <= _MAX_ROWS else [*range(half), *range(count - half, count)]
        rows = [
            [str(self.labels[i]), *(self._cell(name, i) for name in self.columns)] for i in shown
        ]
        if count > _MAX_ROWS:
            rows.insert(half, [f"({count - 2 * half} more)", *["..."] * len(self.columns)])
        return [["", *self.columns], *rows]

    def __repr__(self) -> str:
        rows = self._rows()
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            "  ".join([label.ljust(first), *map(str.rjust, cells, widths, strict=True)])
            for label, *cells in rows
        ]
        return "\n".join([self.title, *lines, *self.notes])

    def _repr_html_(self) -> str:
        def wrap(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        header, *rows = self._rows()
        body = "".join(f"<tr>{wrap('th', row[:1])}{wrap('td', row[1:])}</tr>" for row in rows)
        head = f"{wrap('caption', [self.title])}<thead><tr>{wrap('th', header)}</tr></thead>"
        return f"<table>{head}<tbody>{body}</tbody></table>{wrap('p', self.notes)}"


class Summary(Table):
    """A row for each entry of each parameter, rounded by its sd."""

    def _cell(self, column: str, row: int) -> str:
        value, sd = self.columns[column][row], self.columns["sd"][row]
        if column in ("ess_bulk", "ess_tail", "r_hat"):
            return f"{value:.{3 * (column == 'r_hat')}f}"
        if not (0 < sd < np.inf and np.isfinite(value)):
            return f"{value:.4g}"
        # Three digits of the sd, and the same decimal place for the rest of its row.
        place = int(np.floor(np.log10(sd))) - 2
        if -8 <= place <= 4:
            return f"{value:.{max(-place, 0)}f}"
        return f"{value:.{int(np.clip(np.log10(abs(value) or sd) - place, 0, 16))}e}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Lines of text above some tables. Indexing and `to_pandas` give the last table's columns."""

    lines: list[str]
    tables: list[Table]

    def __getitem__(self, column: str) -> np.ndarray:
        return self.tables[-1][column]

    def to_pandas(self) -> Any:
        return self.tables[-1].to_pandas()

    def __repr__(self) -> str:
        return "\n\n".join(["\n".join(self.lines), *map(repr, self.tables)])

    def _repr_html_(self) -> str:
        head = "<br>".join(map(html.escape, self.lines))
        return "".join([f"<p>{head}</p>", *(table._repr_html_() for table in self.tables)])


def labels_of(values: Any, leading: int) -> list[str]:
    """A name for each number in a pytree, whose arrays have so many `leading` axes."""
    paths, leaves = zip(*jax.tree.leaves_with_path(values), strict=True)
    names = tuple(jax.tree_util.keystr(x, simple=True, separator=".") or "value" for x in paths)
    return Layout(names, tuple(np.shape(x)[leading:] for x in leaves)).labels()


def side_by_side(values: Any, rows: int) -> np.ndarray:
    """The numbers of a pytree as columns, in the order of `labels_of`."""
    return np.concatenate(
        [np.reshape(x, (rows, -1)) for x in jax.tree.leaves(values)], 1, dtype=float
    )
