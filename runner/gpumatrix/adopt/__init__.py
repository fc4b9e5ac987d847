"""What `init` (start at first_matrix.py), `doctor` (checks.py), `audit` and `import` (buildkite/) work with."""
