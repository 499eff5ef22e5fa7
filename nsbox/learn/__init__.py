"""`nsbox learn`: a least-privilege policy from one run of a trusted command.

`traced_run` sets the run up, `trace_filter` has its filter, `observations` collects what
`supervisor.syscall_tracer` and the gateway report, and `policy_builder` makes a policy of that.
"""
