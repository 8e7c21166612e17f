"""Decodes and encodes chunks on the CPU. Start with `chunk_codec`. The others limit how much a chunk may expand."""
