"""Generates the CRD, and the references of fields and metrics."""
