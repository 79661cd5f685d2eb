"""Measuring a call, and deciding when to stop."""
