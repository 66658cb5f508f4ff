"""Extensions: what runs between iterations."""

BUILT_IN = ("Evaluation", "Heartbeat", "Log", "ProgressBar", "Prometheus", "Snapshot")
"""The names that `spec.extensions` can give as a type."""
