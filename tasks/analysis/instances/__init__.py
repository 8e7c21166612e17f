"""`@task(instances=True)`: a user's segmentation of each tile, joined into the objects of a whole array.

`step` checks the declarations and chooses the tile. Then read `stages`, which lists the stages: `segmenting` runs
the task and stores its labels as `runs`; `seams` compares each tile with its neighbours, by the rules in `matching`;
`joining` weighs what they found, and `numbering` numbers the objects and writes those numbers. `selecting` applies
--region and --mask to tiles.

A tile's core is its own pixels, and its extent is those with the halo. A segment is what one tile gave one label. An
object is one or more segments, of one or more tiles.
"""
