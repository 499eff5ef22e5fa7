"""`nsbox mcp`: one persistent sandbox, served to an agent.

Only `server` imports the SDK. `arguments` declares the tools, `tools` performs them in the
`agent_sandbox`, `consent` knows which hosts a person may be asked about, and `formatting` writes
the answers for the model.
"""
