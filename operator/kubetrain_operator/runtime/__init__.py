"""Watches the cluster, runs the planner, and carries out its plans."""
