"""The checkpoint inside an output: the job record, the ledger of finished chunks, its audit, and the lease."""
