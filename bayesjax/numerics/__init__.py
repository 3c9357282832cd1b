"""Special functions, solvers and tracing tools. Nothing here knows any statistics."""
