"""One worker: its messages, its memory budget, and its pipeline of loader, computer and writer."""
