"""The table that a task with `table=True` makes of a whole array.

Start with `stages`. `columns` checks what the task returns for a tile, `placing` keeps the rows that are the tile's
own, and `joining` makes one table of those of all tiles.
"""
