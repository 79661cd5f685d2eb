"""The stages that stand between the caller's arrays and those that a backend takes."""
