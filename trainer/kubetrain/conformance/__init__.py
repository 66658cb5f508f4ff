"""Shows that a strategy trains the same model as a plain one-process torch loop."""
