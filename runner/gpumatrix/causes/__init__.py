"""Pure: from the text of a failure to its cause and advice. Start at classify.py."""
