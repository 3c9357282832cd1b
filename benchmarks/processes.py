"""A measurement in a process of its own, perhaps under another Python."""

import json
import subprocess

NO_PYMC = "  {} skipped: give a Python 3.14 that has PyMC, nutpie and JAX with --pymc"


def in_process(python, module, *arguments):
    """The JSON that a module prints on its last line."""
    run = subprocess.run([python, "-m", module, *arguments], capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"{module} failed:\n{run.stderr[-2000:]}")
    return json.loads(run.stdout.splitlines()[-1])
