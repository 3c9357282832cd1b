"""The named families of distributions."""
