"""Reads a user's function without running it.

Start with `references`, which finds what a function refers to, from its `bytecode`. `context_use` finds what it reads
of its context, and `source_code` reduces its code to a form that ignores comments and layout.
"""
