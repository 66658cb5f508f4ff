"""Which samples each iteration holds, and how they are loaded."""
