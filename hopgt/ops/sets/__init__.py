"""Operators that attend or aggregate over sets of nodes."""
