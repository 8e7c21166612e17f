"""Steps and jobs that go beyond a filter: downsampling, labelling, inference, measurements and statistics.

Start with `blocks`. An analysis of a whole array cuts it into blocks, stores a small table for each, and combines the
tables in a later stage. `measuring` (with its `object_sums`), `statistics` (with its `sort_keys`) and the packages
`label` and `holes` all work that way. So do `instances` and `rows`, whose tables come from a user's task.

`downsampling`, `reduction`, `deconvolution` and the package `infer` are operations in a chain, as filters are.
`pyramid` makes a stage of downsampling for each level of an image.
"""
