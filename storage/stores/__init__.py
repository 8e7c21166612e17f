"""Stores of keyed objects (folders, zips, buckets, web servers), and the staging through which they are changed."""
