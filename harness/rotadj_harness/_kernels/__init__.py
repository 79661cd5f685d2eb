"""Checks for any operator and any gradient, as clients of the core."""
