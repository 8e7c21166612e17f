"""The arrays that a job reads. `sources` opens them, and the others pair their axes, check their grids and select."""
