"""Reads a job file, with the fields that a caller sets, and checks it. It needs no cluster and no torch."""
