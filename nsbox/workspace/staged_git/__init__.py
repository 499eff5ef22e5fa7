"""Keeps a git repository consistent when the changes of a staged workspace are applied."""
