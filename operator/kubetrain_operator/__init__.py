"""The operator: watch, queue, plan, apply."""
