"""The output: its storage, its one writer, its checkpoints and its model file."""
