"""Generates the CRD and the field reference from the dataclasses in kubetrain.api."""
