"""The checkpoint inside an output: the job record, the ledger of finished chunks, its audit, and the lease.

It lives in the output's `.tilewright/` folder, and docs/internals/checkpoint-format.md lists its files. The docstrings
that it links to are part of the format. A "stored object" is a chunk, or a shard if the array has shards. Start with
`audit`, which decides whether one is done.

- Which job is this? `record` is the job record, `job_identity` compares two, and `marks` recognises a job's output.
- What is done? `sink` commits stored objects and records them in the `ledger`, which `audit` checks against the store,
  if need be by their `checksums`. `partials` saves the iterations of a tile that is not done yet.
- Who may write? The one run that holds the `lease`. It keeps its `run_status` in the lease file.
- What has changed since the last run? `code_changes` and `dependencies` cover the tasks, and `seen_sources` and
  `missing_chunks` the sources. `consent` decides whether `--accept` covers a change. `growth` carries it all over to
  sources that have grown, and `regions` tells whether a region has only been widened.

`envelope` gives each binary file its header and checksum.
"""
