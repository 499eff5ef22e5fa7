"""What runs inside a sandbox. Each module is sent as source, so it uses only the standard library.

A probe reports and does not judge. It is bounded, and harmless with no sandbox around it.
"""
