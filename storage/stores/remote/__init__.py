"""Stores reached over the network, through obstore."""
