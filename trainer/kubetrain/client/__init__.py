"""Talks to a cluster, and prints nothing. It does not import torch, nor `kubernetes` until a connection is made."""
