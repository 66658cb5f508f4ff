"""Plugins: the base class, and the precisions."""
