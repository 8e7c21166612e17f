"""The model of a computation: jobs, stages, tiles, chains of operations, and the device that runs them.

Start with `job`. A job is a list of stages, and each stage has a `computation`, which says what it reads for a box of
its result and computes that box. The usual computation is a `chain`. It applies one `operation` after another, with
`padding` at the array's edge, and gives each a `context`. `transposing` puts a result's axes in another order.
`reach` has the arithmetic on the boxes that many tiles read, and `growth` finds what a longer source outdates.

`tiling` cuts a stage into tiles and units of work, and `footprint` estimates the memory that a tile takes. `device` is
where a worker computes, and `arrays` has the helpers that let the same code run on NumPy and CuPy.
Tiles share a model's predictions through the `prediction_cache`.
"""
