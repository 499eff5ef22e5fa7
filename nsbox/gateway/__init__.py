"""The network gateway: a helper process that serves listeners opened inside each sandbox.

`rules`, `tls` and `detect_protocol` decide, and do no I/O. `session` serves one sandbox, through
`dns_server` for DNS and `proxy` for connections. Only `connect` reaches the outside. `resolver` is
a second process, and `confinement` restricts both.
"""
