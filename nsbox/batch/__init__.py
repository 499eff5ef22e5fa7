"""`nsbox batch`: many jobs, each in a fresh sandbox.

`lines` reads the file, `jobs` checks each line, and `flow` hands the jobs to `local` or `cluster`.
Both run them with an `engine`, under the rules of `policies`. Their `records` go to `output`.
"""
