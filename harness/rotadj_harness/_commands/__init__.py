"""The subcommands of `rotadj`, and the workers that they start."""
