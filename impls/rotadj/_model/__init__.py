"""The vocabulary that all other parts share. Nothing here computes on an image."""
