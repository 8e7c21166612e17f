"""The checks of `tilewright doctor`, on one machine or on every node of a cluster."""
