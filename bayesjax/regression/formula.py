"""The text of a formula: its two sides, and the columns that it names."""

import keyword
import re
from collections.abc import Callable, Container, Iterable

QUOTED = r"`[^`]*`|'[^']*'|\"[^\"]*\""
_NAMES = re.compile(rf"{QUOTED}|(?<![\w.])[^\W\d][\w.]*(?![\w.]|\s*[(=][^=])|(?<!\w)\.(?!\w)")
_OPERATORS = frozenset(["and", "else", "for", "if", "in", "is", "not", "or"])


def read_names(texts: Iterable[str], columns: Iterable[str]) -> set[str]:
    """The columns that some parts of a formula may use. A dot stands for them all."""
    tokens = {token.strip("`'\"") for text in texts for token in _NAMES.findall(text)}
    columns = set(columns)
    # In `Petal.Length.size`, the column is followed by an attribute.
    stems = {x[: dot.start()] for x in tokens - columns for dot in re.finditer(r"\.", x)}
    methods = {x for text in texts for x in re.findall(r"([^\W\d][\w.]*)\.\w+\s*\(", text)}
    stems |= {x[: end.start()] for x in methods for end in re.finditer(r"\.|$", x)}
    return columns if "." in tokens else columns & (tokens | stems)


def mask_quoted(text: str) -> str:
    """The text with its quoted parts blanked, so that operators in them do not count."""
    return re.sub(QUOTED, lambda match: "_" * len(match[0]), text)


def has_bar(text: str) -> bool:
    """Whether there is the bar of a group term, as against a logical one inside a call."""
    in_call: list[bool] = []
    for token in re.findall(r"\w\s*\(|[(){}|]", mask_quoted(text)):
        if token == "|" and not any(in_call):
            return True
        if token in (")", "}"):
            in_call = in_call[:-1]
        elif token != "|":
            in_call.append(token != "(")
    return False


def expand_dot(text: str, columns: Iterable[str]) -> str:
    rest = " + ".join(f"`{name}`" for name in columns) or "1"
    return _NAMES.sub(lambda match: f"({rest})" if match[0] == "." else match[0], text)


def rename_odd(text: str, columns: Container[str], rename: Callable[[str], str]) -> str:
    """The text with columns that Python cannot spell, such as `yield` and `x.1`, renamed."""

    def replace(match: re.Match[str]) -> str:
        name = match[0].strip("`") if keyword.iskeyword(match[0].strip("`")) else match[0]
        is_python = all(x.isidentifier() and not keyword.iskeyword(x) for x in name.split("."))
        is_odd = name in columns and not is_python and match[0] not in _OPERATORS
        return rename(name) if is_odd else match[0]

    return _NAMES.sub(replace, text)


def split_formula(formula: str) -> tuple[str, str]:
    """The response and the right-hand side, with R's power and negation written as Python's."""
    if not isinstance(formula, str):
        raise TypeError(f"The formula must be text, such as 'y ~ x', but is {formula!r}.")
    text = re.sub(rf"({QUOTED})|\^", lambda match: match[1] or "**", formula)
    # R's ! binds loosely, as `not` does. After an operator Python allows only the tight ~.
    text = re.sub(rf"({QUOTED})|(?<=\()\s*!(?!=)", lambda match: match[1] or "not ", text)
    text = re.sub(rf"({QUOTED})|!(?=\(|[\w.]+\s*[)&|])", lambda match: match[1] or "~", text)
    sides = re.split(r"(?<![(&|*+])(?<![(&|*+] )~", mask_quoted(text))
    if len(sides) != 2 or not all(side.strip() for side in sides):
        raise ValueError(f"The formula must have the form 'response ~ terms', but is {formula!r}.")
    if re.search(r"-\s*offset\s*\(", sides[1]):
        raise ValueError("An offset cannot be subtracted as a term. Write + offset(-x).")
    return text[: len(sides[0])].strip(), text[len(sides[0]) + 1 :].strip()
