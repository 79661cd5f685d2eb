"""The virtual GPU itself: its memory, its streams, and the launches that it runs."""
