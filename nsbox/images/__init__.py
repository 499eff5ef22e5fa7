"""Root file systems: importing, keeping and verifying them.

A run needs only `store`, and `trust` if signatures are required. The rest is for `nsbox image`.
"""
