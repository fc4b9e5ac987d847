"""Pure: which cells are wanted, what their tests need, and which shard each test is in."""
