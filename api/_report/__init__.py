"""The HTML page of `tilewright report`."""
