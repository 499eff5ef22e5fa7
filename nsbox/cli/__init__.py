"""The `nsbox` command. The library never imports this package."""
