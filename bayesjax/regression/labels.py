"""Labels as people type them: which are the same, which are ambiguous, and which are numbers."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
lazy import pandas

# Text that is all numbers passes for labels only if it has few of them, and repeats them.
MAX_CODES = 12
_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")
_PUNCTUATION = re.compile(r"[.,;:]+(?=[ \n]|\Z)")
_NUMBER = re.compile(r"[-+−]?[$€£]?(?!0\d)\.?\d[\d., ]*([eE][-+]?\d+)? ?[%€]?")
_DATE = re.compile(r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T]\d\d?:\S+)?")


def clean(label: Any) -> Any:
    """Text in Unicode's composed form, without spare or invisible spaces."""
    if not isinstance(label, str):
        return label
    if not label.isascii():
        label = unicodedata.normalize("NFC", _INVISIBLE.sub("", label))
    return " ".join(label.split())


def as_categorical(values: Any) -> pandas.Categorical:
    """Values of any kind as labels, in sorted order unless they already have one."""
    if isinstance(values, pandas.Categorical):
        return values
    codes, levels = pandas.factorize(values, sort=True)
    return pandas.Categorical.from_codes(codes, levels, validate=False)


def merge_equal(labels: pandas.Categorical, sort: bool) -> pandas.Categorical:
    """The labels after `clean`, with those that then agree as one level."""
    levels = labels.categories.tolist()
    if (cleaned := list(map(clean, levels))) == levels:
        return labels
    renumbered, merged = pandas.factorize(pandas.Index(cleaned), sort=sort)
    codes = np.where(labels.codes < 0, -1, renumbered[labels.codes])
    return pandas.Categorical.from_codes(codes, merged, ordered=labels.ordered)


def near_duplicates(levels: Iterable[Any]) -> list[tuple[Any, Any]]:
    """The pairs of clean labels that differ only in case or in punctuation after a word.

    If folding the case would leave one label, as of AA, Aa and aa, then the case is the meaning.
    """
    levels = list(levels)
    text = "\n".join(map(str, levels))
    if len(set(text.casefold().split("\n"))) > 1:
        text = text.casefold()
    first: dict[str, Any] = {}
    keys = _PUNCTUATION.sub("", text).split("\n")
    pairs = ((first.setdefault(key, x), x) for key, x in zip(keys, levels, strict=True))
    return [(earlier, later) for earlier, later in pairs if earlier is not later]


def _cure(name: str) -> str:
    quoted = name if name.isidentifier() else f"`{name}`"
    return f"make the column categorical, or write factor({quoted})"


def two_spellings(name: str, one: Any, other: Any) -> ValueError:
    return ValueError(
        f"The column {name!r} has both {one!r} and {other!r}, which may be one label spelt in two "
        f"ways. If so, use one spelling. If they differ, {_cure(name)}."
    )


def check_spelling(labels: pandas.Categorical, name: str) -> None:
    """Refuse text in which it is not clear which rows have the same label."""
    for pair in near_duplicates(labels.categories.tolist()):
        raise two_spellings(name, *pair)
    if "" in labels.categories:
        raise ValueError(
            f"The column {name!r} has blank cells. If they are missing values, write them as None. "
            f"If the blank is a label, {_cure(name)}."
        )


def refuse_numbers(labels: pandas.Categorical, name: str, rows: Any) -> None:
    """Refuse text that is dates, or mostly numbers. `rows` has their positions in the frame."""
    if len(labels.categories) and all(_DATE.fullmatch(str(x)) for x in labels.categories):
        raise ValueError(
            f"The column {name!r} holds dates as text, such as {labels[0]!r}. Convert it to "
            f"numbers, such as days. If they are labels, {_cure(name)}."
        )
    is_number = np.array([bool(_NUMBER.fullmatch(str(x))) for x in labels.categories])
    cells = is_number[labels.codes]
    if is_number.sum() < 2 or max(is_number.mean(), cells.mean()) < 0.5:
        return
    if cells.all() and len(is_number) <= min(MAX_CODES, len(cells) / 2):
        return
    i = cells.argmin()
    cell = f"such as {labels[i]!r}" if cells[i] else f"but row {rows[i]} has {labels[i]!r}"
    raise ValueError(
        f"The column {name!r} holds numbers as text, {cell}. Convert it to numbers, with None for "
        f"a missing value. If they are labels, {_cure(name)}."
    )
