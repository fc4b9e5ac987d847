"""Fits well-known pytest plugins to a session that several processes share."""
