"""The output folder, and the steps from its event log to its reports. Start at publish.py."""
