"""The folder that a child process finds first on its path."""
