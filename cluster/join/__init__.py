"""`--join`: copies of one command, on any machines, that do a job together.

Start with `copy`, which drives while it holds the lease at the `meeting_place`, and follows while another copy does.
`leading` is the first part, and `following` the second. The driver tells the others what they need to know in a
`notice` in that lease. `offer` is what a copy brings to the cluster, and `network` chooses its address.
`shared_progress` lets every copy show the job's progress, and `errors` has the errors that end one copy alone.
"""
