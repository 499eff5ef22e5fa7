"""The supervisor: one process and one event loop for all the sandboxes of one caller.

It keeps the deadlines, so a busy or stopped caller extends none, and it ends every sandbox when
the caller dies. It needs only the standard library.
"""
