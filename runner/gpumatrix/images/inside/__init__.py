"""Scripts that an image's own Python runs. The bytes of the two for the project are part of its content address."""
