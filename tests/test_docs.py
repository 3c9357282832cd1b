"""The examples in the README, the docs and the docstrings all run."""

import doctest
import importlib
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import bayesjax as bj

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


LONG = ["exact.md", "latent.md", "mixed.md"]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in LONG))
        for page in filter(python_blocks, PAGES)
    ],
)
def test_page(page, capsys):
    """Where a `print` line ends in a comment, that comment is what it prints."""
    code = "\n".join(python_blocks(page))
    exec(compile(code, page.name, "exec"), {})
    printed = capsys.readouterr().out
    assert printed
    for promised in re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE):
        assert promised in printed


@pytest.mark.slow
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


def test_the_readme_with_the_optimised_code_that_users_get():
    """The other tests here compile with XLA's optimiser off, unless XLA_FLAGS is set."""
    code = "\n".join([*python_blocks(ROOT / "README.md"), "print(post['dose'].mean())"])
    run = [sys.executable, "-c", code]
    printed = subprocess.check_output(run, env=os.environ | {"XLA_FLAGS": ""}, text=True)
    exec(code, scope := {})
    assert float(printed.split()[-1]) == pytest.approx(float(scope["post"]["dose"].mean()), 1e-9)
