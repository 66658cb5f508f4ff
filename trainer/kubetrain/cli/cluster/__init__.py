"""The commands that talk to a cluster. None of them imports torch."""
