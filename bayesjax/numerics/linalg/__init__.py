"""Dense, blockwise and sparse linear algebra."""
