"""`nsbox learn`: a least-privilege policy from one run of a trusted command.

`lesson` sets the run up, `calls` has its filter, `uses` collects what `supervisor.recorder` and the
gateway report, and `draft` makes a policy of that.
"""
