"""Letting git work in a sandbox that never writes to the host's git folders.

Each has a private copy (`mirror`), and the caller carries plain data across. `repositories` does
that for a live workspace, and `outside` for a staged one whose git folder lies elsewhere.
"""
