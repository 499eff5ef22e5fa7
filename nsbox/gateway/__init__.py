"""The network gateway: a helper process that serves listeners opened inside each sandbox.

`hosts`, `addresses`, `rules`, `tls` and `sniffing` decide, and do no I/O. `session` serves one
sandbox, through `stub` for DNS and `web` for connections. Only `dialling` connects to the outside.
`resolver` is a second process, and `confinement` restricts both. `presets` runs in the caller.
"""
