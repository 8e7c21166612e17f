"""Keeps the meaning of a job that began in checkpoint format 1.

`choice` finds such jobs. `steps`, `nodata` and `output` give them their identity, no-data value and output.

Format 1 differs from format 2 in these ways:

- The job record has no field after `stages`, and its fingerprint is of a list of the id, sources, identity and stages.
  It is read as having no consents, and `began_in_format_1`.
- Secret parameters are in the clear, and a URL's login and query are *** and 8 bytes of their SHA-256. They are read as
  hashed with the job id as salt, and the lease's notes are redacted.
- The identity includes the content of each named file with one of 21 suffixes, such as .pt and .npy. A run works out
  its own identity that way, to compare the two. It notes those files as dependencies before it migrates the record.
- A batch is TWLEDG01, with no grid in its header and records of five integers. Their ctimes and content are read as 0.
  If the digest still holds, a worker reads the source once and records both. A bucket has no ctimes, so is not read.
- A partial result is TWPART01, with a digest of sizes and stamps. It is valid while those are.
- There is no `seen`. `storage.checkpoint.seen_sources` says what follows from that.

If an output's first record has `began_in_format_1`, a run plans the command as format 1 did. That plan stands for every
array of the output if it matches the record of any. Otherwise the command is planned as a new job. Two records that
differ in that field are never the same job, unless the array was received. In such a job:

- The no-data value follows format 1's rule, which gives one value at most. A TIFF's has the digits in the record.
- The attributes and axis names of the array and its levels come from the array itself. If it has none yet, they come
  from its group's consolidated metadata, or else from the plan.
- The separator in Zarr 2 is the source's, if that is Zarr 2, and otherwise a dot.
- The group's files stay as they are, if its mark has a `digest` and lists the same arrays. What it has lost is written
  again.
"""
