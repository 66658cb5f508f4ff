"""Builds the objects of a job, as plain dicts."""
