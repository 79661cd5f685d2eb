"""What a benchmark of rotation times, and how its answers are checked."""
