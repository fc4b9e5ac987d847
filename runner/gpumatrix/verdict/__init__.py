"""Pure: from the events of one or more runs to results, cell statuses, the audit and the exit code."""
