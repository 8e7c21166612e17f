"""Where an array lies in the world. `stated_grid` reads that from its metadata, and `comparison` compares two."""
