"""The one way from a call to a kernel: arguments are checked, and a cached plan is run."""
