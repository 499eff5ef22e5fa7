"""`nsbox mcp`: one lasting sandbox, served to an agent.

Only `server` imports the SDK. `arguments` declares the tools, `tools` performs them in the `box`,
`consent` knows which hosts a person may be asked about, and `wording` writes for the model.
"""
