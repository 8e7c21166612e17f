"""Sends a request to a Ray cluster's job server, and follows it there.

Start at `client`. It makes a `portable_request`, with absolute paths (`absolute_paths`) and portable steps
(`step_transport`). `submission` zips that with `bootstrap`, the program that runs first on the cluster's head, and then
reads the job's messages and result from its log. `job_server` makes the HTTP requests. On the head, `bootstrap` checks
the versions and hands over to `tilewright._head`.
"""
