"""One file for each command, with its flags and its flow. Start at run.py.

Each defines SUMMARY, EXAMPLES, add_flags and main, and is named in COMMANDS in cli/parser.py. --help and shell
completion load them all, so each imports its machinery only within its functions.
"""
