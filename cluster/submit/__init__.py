"""Sends a request to a Ray cluster's job server, and follows it there."""
