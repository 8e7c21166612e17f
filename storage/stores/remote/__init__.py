"""Stores reached over the network, through obstore: buckets (S3, Google Cloud, Azure) and web servers.

Start at `stores`, which implements `Store`, and reads objects through `reader`. `staging` implements `Staging` for a
bucket, and sends large objects through `upload`. Every request goes through `connection`, which retries it, takes its
client from `credentials`, and has `errors` translate what goes wrong. `urls` keeps a URL's secrets apart from the rest.
"""
