"""Sandboxes that have a name, and outlive the `nsbox start` that made them.

Each has a `keeper`: a process that is its caller, and takes requests on a socket in the state
folder, which no sandbox can see. `remote` sends those requests. `survey` finds what is running.
"""
