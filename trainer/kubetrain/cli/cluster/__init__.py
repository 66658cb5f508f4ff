"""The commands that talk to a cluster: their arguments and their printing. None of them imports torch."""
