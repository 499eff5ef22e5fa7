"""The resolver: a helper process that asks the host's C library for a name's addresses.

That needs files and Unix sockets, which the gateway is denied as it parses what sandboxes send. All
that the resolver hears of a sandbox is a well-formed name that the rules allow.

Its first report is "ready" with the layers that confine it, or "failed" with the cause. A request
is a name and a flag, with a socket for the answer.
"""

END_OF_ANSWER = b"\n"
