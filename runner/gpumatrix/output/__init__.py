"""The folders that runs write and read, and the steps from a verdict to its reports."""
