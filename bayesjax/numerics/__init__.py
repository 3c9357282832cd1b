"""Special functions, solvers and quadrature rules. Nothing here knows any statistics."""
