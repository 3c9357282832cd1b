"""lme4's group terms, such as `(x | g)`, cut out of a formula."""

import re
from typing import NamedTuple

from ..formula import has_bar, mask_quoted

_NAME = r"`[^`]+`|[^\W\d][\w.]*"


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
    pattern = rf"(?:(?:C|factor)\()?({_NAME})\)?"
    found = [re.fullmatch(pattern, part) for part in _split(text, ":")]
    if not all(found):
        raise ValueError(
            f"The formula is malformed: the groups {text!r} must be a column, a:b or a/b. Put a "
            "name with spaces between backticks."
        )
    return tuple(match[1].strip("`") for match in found if match)


def declared_groups(text: str) -> set[str]:
    """The columns that are inside `factor()`, whose labels are then taken as they are spelt."""
    return {name.strip("`") for name in re.findall(rf"\b(?:C|factor)\(({_NAME})\)", text)}


def split_terms(right: str) -> tuple[str, list[Term]]:
    """The fixed part of a right-hand side, and its group terms with `a/b` expanded."""
    fixed, terms = [], []
    for part in _split(right, "+"):
        if not has_bar(part):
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
