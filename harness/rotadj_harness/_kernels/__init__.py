"""Checks for code that is no rotation: any kernel, any linear operator, and any gradient."""
