"""What `init` (start at first_matrix.py), `doctor` (doctor.py), `audit` and `import` (buildkite/) work with."""
