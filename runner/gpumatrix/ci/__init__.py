"""Pipelines for GitHub Actions, GitLab and Buildkite. Start at jobs.py, and then read the file of one system."""
