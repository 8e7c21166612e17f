"""A user's tasks, as the jobs in `meanings.py` have identified them. An edit of their code would be another job."""

import tilewright as tw


@tw.task(halo=0)
def same(tile):
    return tile


@tw.task(halo=1)
def shifted_sum(tile):
    result = tile.copy()
    result[1:] += tile[:-1]
    return result


@tw.task(halo=0)
def filled(tile, context):
    return tile * (tile != context.nodata)


@tw.task(halo=0)
def minus(tile, other):
    return tile - other
