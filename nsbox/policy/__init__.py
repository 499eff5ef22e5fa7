"""Settings.

`model` declares each one once and `values` reads its spellings. `documents` turns a file's bytes
into data, `files` and `declarations` turn that into layers, and `layers` merges them.
"""
