"""Time R's packages in a process of their own."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

# `clock(f)` gives the median seconds of repeated calls, and keeps the last result in `result`.
PRELUDE = """
options(digits = 17, warn = -1)
clock <- function(f, times = 5) median(sapply(seq_len(times), function(i) {
  began <- Sys.time(); result <<- f(); as.numeric(Sys.time() - began, units = "secs")
}))
"""


def run_r(code, packages, **frames):
    """The numbers that the code prints with `cat`. Each frame is there under its name."""
    if not shutil.which("Rscript"):
        raise SystemExit(f"This benchmark needs R, with {', '.join(packages)} and OpenBLAS.")
    with tempfile.TemporaryDirectory() as folder:
        lines = [PRELUDE, *(f"suppressMessages(library({name}))" for name in packages)]
        for name, frame in frames.items():
            frame.to_csv(Path(folder, f"{name}.csv"), index=False)
            lines.append(f'{name} <- read.csv("{name}.csv", stringsAsFactors = TRUE)')
        Path(folder, "job.R").write_text("\n".join([*lines, code]))
        job = subprocess.run(["Rscript", "job.R"], cwd=folder, capture_output=True, text=True)
    if job.returncode:
        raise RuntimeError(job.stderr[-2000:])
    return np.array(job.stdout.replace("NA", "nan").split(), float)
