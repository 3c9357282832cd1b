"""One expression of a formula, such as `I(x - x.mean())`, evaluated as a statistician means it.

It is Python, with three changes. Arithmetic is in floats. `|` and `&` are logical, with R's
precedence. And a part that sums up the rows, such as `x.mean()`, keeps the value it had in the fit.
"""

import ast
import functools
import numbers
import re
from collections.abc import Callable, Container
from typing import Any

import numpy as np
lazy import pandas

from ..tracing.inputs import UnknownNameError
from .formula import QUOTED, rename_odd
from .frames import Table, no_column
from .functions import as_number, functions
from .labels import check_spelling, clean, refuse_numbers

_LOGICAL = frozendict({"|": " or ", "||": " or ", "&": " and ", "&&": " and "})


def _call(name: str, *args: Any, keywords: Any = ()) -> ast.Call:
    nodes = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in args]
    return ast.Call(ast.Name(name), nodes, list(keywords))


class _Rewriter(ast.NodeTransformer):
    """Routes columns, arithmetic and calls through the methods of `_Evaluation`."""

    def __init__(self, quoted: dict[str, str], columns: Container[str]) -> None:
        self.quoted, self.columns = quoted, columns
        self.names: list[str] = []  # of the columns used
        self.is_rowwise = True  # whether it is certain that no row's value depends on another
        self._parts, self._is_nested = 0, False

    def _column(self, node: ast.AST) -> str | None:
        """The column that a name stands for, which may be quoted or have dots in it."""
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return name
            case ast.Name(name) if name in self.quoted:
                return self.quoted[name]
            case ast.Name() | ast.Attribute() if ast.unparse(node) in self.columns:
                return ast.unparse(node)
        return None

    def _remembered(self, node: ast.expr) -> ast.expr:
        """Inside a lambda or a comprehension, a single number is no summary of the rows."""
        self._parts += 1
        part = ast.Lambda(ast.arguments(), node)
        return node if self._is_nested else _call("_remember", self._parts, part)

    def visit(self, node: ast.AST) -> Any:
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        if not is_stored and (name := self._column(node)) is not None:
            self.names.append(name)
            return _call("_column", name)
        if isinstance(node, ast.Lambda | ast.ListComp | ast.DictComp | ast.GeneratorExp):
            self.is_rowwise, was_nested, self._is_nested = False, self._is_nested, True
            node, self._is_nested = self.generic_visit(node), was_nested
            return node
        if isinstance(node, ast.Attribute | ast.Subscript):
            self.is_rowwise = False
            if isinstance(node.value, ast.Name) and node.value.id in ("np", "contr"):
                return self.generic_visit(node) if isinstance(node, ast.Subscript) else node
            return self._remembered(self.generic_visit(node))  # type: ignore[arg-type]
        return super().visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        left, right = (_call("_number", self.visit(x)) for x in (node.left, node.right))
        operation = ast.BinOp(left, node.op, right)
        return self._remembered(operation) if isinstance(node.op, ast.MatMult) else operation

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not | ast.Invert):
            return _call("_logical", "not", self.visit(node.operand))
        return ast.UnaryOp(node.op, _call("_number", self.visit(node.operand)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        kind = "or" if isinstance(node.op, ast.Or) else "and"
        return functools.reduce(
            functools.partial(_call, "_logical", kind), map(self.visit, node.values)
        )

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        for side in [node.left, *node.comparators]:
            if isinstance(side, ast.Constant):
                side.value = clean(side.value)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        """A name that is called is a function, even if a column has that name too."""
        name = node.func.id if isinstance(node.func, ast.Name) else None
        self.is_rowwise &= name in functions() and name != "lag"
        function = node.func if name else self.visit(node.func)
        is_factor = name in ("C", "factor") and bool(node.args)
        first = len(self.names)
        args = [self.visit(x) for x in node.args]
        if is_factor and (column := self._column(node.args[0])) is not None:
            args[0] = _call("_declared", column)
        elif is_factor:
            args[0] = _call("_as_labels", args[0], *self.names[first:])
        keywords = [self.visit(x) for x in node.keywords]
        self._parts += 1
        return self._remembered(_call("_apply", self._parts, function, *args, keywords=keywords))


class _Evaluation:
    """What the rewritten code calls, for one table. `memory` is filled in while fitting."""

    def __init__(self, table: Table, memory: dict[int, Any], is_fit: bool) -> None:
        self.table, self.memory, self.is_fit = table, memory, is_fit

    def _column(self, name: str) -> pandas.Series:
        values, _, kind = self.table[name]
        if kind == "text":
            check_spelling(values, name)
        if kind == "time":
            raise TypeError(
                f"The column {name!r} holds times. Convert it to numbers, such as days."
            )
        is_whole = kind == "number" and values.dtype.kind in "iu"
        return pandas.Series(as_number(values) if is_whole else values, copy=False)

    def _declared(self, name: str) -> pandas.Series:
        """A column inside `factor()`, where any values are labels."""
        values = self.table[name].values
        return pandas.Series(as_number(values) if values.dtype == bool else values, copy=False)

    def _as_labels(self, values: Any, *names: str) -> Any:
        """Whole numbers that come from integers are named as integers."""
        kinds = {self.table[name].values.dtype.kind for name in names}
        is_float = getattr(values, "dtype", None) == np.float64
        if is_float and kinds <= set("iu") and ((values % 1 == 0) & (abs(values) < 2**53)).all():
            return values.astype(np.int64)
        return values

    _number = staticmethod(as_number)

    @staticmethod
    def _logical(kind: str, *operands: Any) -> Any:
        return getattr(np, f"logical_{kind}")(*operands)

    def _apply(self, part: int, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if isinstance(function, np.ufunc) and "d" in "".join(function.types):
            args = tuple(map(as_number, args))
        if getattr(function, "__is_stateful_transform__", False):
            options["_state"] = self.memory.setdefault(part, {})
        return function(*args, **options)

    def _remember(self, part: int, compute: Callable[[], Any]) -> Any:
        if part in self.memory:
            return self.memory[part]
        value = compute()
        is_array = isinstance(value, np.ndarray | pandas.Series | pandas.Index)
        is_summary = isinstance(value, numbers.Number | np.generic | str | tuple)
        if self.is_fit and (is_summary or (is_array and value.shape[:1] != (len(self.table),))):
            self.memory[part] = value
        return value


def as_matrix(value: Any) -> np.ndarray:
    """The value of an expression, with a column for each part of a basis."""
    value = getattr(value, "__wrapped__", value)
    if isinstance(value, dict):
        return np.column_stack(list(value.values()))
    return np.asarray(value).reshape(len(value), -1)


class Expression:
    """Code to evaluate on the rows of a fit first, and then on any new rows."""

    def __init__(self, text: str, columns: Container[str], is_name: bool = False) -> None:
        """With `is_name`, the whole text names a column."""
        source = f"`{text}`" if is_name else rename_odd(text, columns, "`{}`".format)
        quoted: dict[str, str] = {}

        def translate(token: re.Match[str]) -> str:
            if not token[0].startswith("`"):
                return _LOGICAL.get(token[0], token[0])
            quoted[alias := f"_quoted{len(quoted)}"] = token[0][1:-1]
            return alias

        try:
            tree = ast.parse(re.sub(rf"{QUOTED}|\|+|&+", translate, source).strip(), mode="eval")
        except SyntaxError as error:
            raise ValueError(f"The formula is malformed at {text}: {error.msg}.") from None
        rewriter = _Rewriter(quoted, columns)
        self._tree = ast.fix_missing_locations(rewriter.visit(tree))
        self.text, self.names, self._is_rowwise = text, rewriter.names, rewriter.is_rowwise
        self._memory: dict[int, Any] | None = None

    def evaluate(self, table: Table) -> Any:
        is_fit, self._memory = self._memory is None, self._memory or {}
        evaluation = _Evaluation(table, self._memory, is_fit)
        hooks = {x: getattr(evaluation, x) for x in vars(_Evaluation) if not x.startswith("__")}
        try:
            with np.errstate(all="ignore"):
                value = eval(compile(self._tree, self.text, "eval"), {**functions(), **hooks})
        except NameError as error:
            dotted = re.search(rf"{error.name}[\w.]*(?![\w.(])", self.text)
            raise no_column(dotted[0] if dotted else str(error.name), table.available) from None
        except UnknownNameError:
            raise
        except Exception as error:
            self.refuse_numbers(table)
            if str(error).startswith("The "):
                raise
            raise ValueError(f"The formula cannot be evaluated at {self.text}: {error}") from None
        if isinstance(value, numbers.Number | np.generic):
            return np.full(len(table), value)
        if not hasattr(value, "__len__") or len(as_matrix(value)) != len(table):
            raise ValueError(f"{self.text} must have a value for each of the {len(table)} rows.")
        return value

    def refuse_numbers(self, table: Table) -> None:
        """Raise if a column that it uses holds numbers as text."""
        for name in self.names:
            if name in table.columns and table[name].kind == "text":
                refuse_numbers(table[name].values, name, table.rows)

    def depends_on_other_rows(self, table: Table, value: Any) -> bool:
        """Whether some rows have another value by themselves, repeated or in another order."""
        if self._is_rowwise:
            return False
        whole, some = as_matrix(value), np.unique(np.linspace(0, len(table) - 1, 6).astype(int))
        for rows in [*some[:, None], np.tile(some[::-1], 2), np.arange(len(table))[::-2]]:
            try:
                part = as_matrix(self.evaluate(table.take(rows)))
            except ValueError:
                return True
            if part.dtype.kind == whole.dtype.kind == "f" and part.shape == whole[rows].shape:
                agrees = (abs(part - whole[rows]) <= 1e-9 * abs(whole).max(0)).all()
            else:
                agrees = np.array_equal(part, whole[rows])
            if not agrees:
                return True
        return False
