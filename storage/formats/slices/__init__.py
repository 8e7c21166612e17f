"""Many TIFF slices as one array, with axes from their names. Start with `reader`, or `pattern` for a pattern."""
