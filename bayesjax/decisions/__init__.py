"""From a posterior to a choice: estimates, tests and comparisons."""
