"""Rotation as a client of the core: its cases, reference, bounds, laws and peers."""
