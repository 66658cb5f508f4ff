"""Tasks to try kubetrain with, and to copy from. They need the `examples` extra."""
