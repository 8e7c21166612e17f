"""Sends an output's chunks over a network as they are committed, and receives them.

Start with `wire.py`, which specifies the protocol. Both ends also share `address.py` for sockets, and `description.py`
for the array's metadata.

`emit.py` is the sending end. At the receiving end, `listener.py` reads frames from a socket, `receiver.py` answers
them, `reassembly.py` joins them into chunks, and `replica.py` writes those as an array.

In a sharded output, the stored objects that a stream carries are shards. The protocol calls them chunks all the same.
"""
