"""Finds which chunks or shards of an array are stored. Start with `objects`. `local` lists a folder natively."""
