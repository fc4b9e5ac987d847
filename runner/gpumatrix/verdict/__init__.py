"""From the events of one or more runs to results, the audit and the exit code, with no I/O. Start at judge.py."""
