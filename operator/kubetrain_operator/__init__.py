"""The operator: watch -> queue -> plan -> apply. `model`, `builders` and `plan` are pure; `runtime` does the I/O."""
