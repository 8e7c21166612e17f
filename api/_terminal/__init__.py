"""What a terminal shows: progress, messages and results as text."""
