"""Extensions: what runs between iterations."""

BUILT_IN = (
    *("EarlyStopping", "Evaluation", "GradientNorm", "Heartbeat", "KeepBest", "LearningRate", "Log", "Memory"),
    *("ParameterStatistics", "Plot", "Profiler", "ProgressBar", "Prometheus", "Snapshot", "Table", "TensorBoard"),
    *("Throughput", "WeightAverage"),
)
"""The names that `spec.extensions` can give as a type."""
