"""Readers for git's files, which a sandbox may have written. Nothing here runs git."""
