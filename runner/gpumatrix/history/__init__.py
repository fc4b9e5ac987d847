"""What each test took and needed before, and how that is stored."""
