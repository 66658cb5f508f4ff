"""Decides what should happen to a job. No I/O, and no clock but the one passed in."""
