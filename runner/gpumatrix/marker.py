"""The needs_gpu marker under plain pytest."""
