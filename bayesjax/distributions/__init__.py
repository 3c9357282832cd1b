"""The `Distribution` interface, its families, supports and credible regions."""
