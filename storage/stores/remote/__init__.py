"""Stores reached over the network, through obstore: buckets (S3, Google Cloud, Azure) and web servers.

Start at `stores`, which implements `Store` for a bucket; `web` does so for a web server. Both read objects through
`reader`, which gets their bytes from `fetch`. `staging` implements `Staging` for a bucket, with the `conditions` that
its server honours, and sends large objects through `upload`.

Every request goes through `connection`, which retries it, takes its client from `credentials`, keeps the server's
`traits`, and has `errors` translate what goes wrong. `plain_http` makes the requests that obstore cannot. `urls` keeps
a URL's secrets apart from the rest.
"""
