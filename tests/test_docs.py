"""The examples in the README, the docs and the docstrings all run."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import jax
import pytest

import bayesjax as bj

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
def test_page(page, capsys):
    """Where a `print` line ends in a comment, that comment is what it prints."""
    code = "\n".join(python_blocks(page))
    exec(compile(code, page.name, "exec"), {})
    printed = capsys.readouterr().out
    assert printed
    for promised in re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE):
        assert promised in printed


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(bj.__path__, "bayesjax.")]
    results = [
        doctest.testmod(importlib.import_module(x), extraglobs={"bj": bj, "jax": jax})
        for x in names
    ]
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    assert "draws: ok" in capsys.readouterr().out
