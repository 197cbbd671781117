"""Operators that run along sequences."""
