"""Stores of keyed objects (folders, zips, buckets, web servers), and the staging through which they are changed.

In this package an object is the bytes under one key: a file, a member of a zip, or an object in a bucket.

Start with the two interfaces. `store.Store` reads, and is implemented in `folder`, `zipped` and `remote`.
`staging.Staging` writes, and is implemented in `folder_staging` and `remote`. A writer is fenced when its staging
folder is closed: from then on its changes fail, so that a run which was taken over cannot damage its successor's work.
`probe` tries out what staging needs of a store, before the first write.
"""
