"""Splits a stage that cannot be computed well in one pass into several, with temporary arrays between them.

Start with `plan`. `folding` chooses the passes of a reduction over long axes, and `rechunking` those between chunks
that do not suit each other. `temporaries` makes the stages. The planner calls `plan_passes` for every job.
"""
