"""Typed wrappers for the system calls that `os` lacks. They raise OSError and decide nothing."""
