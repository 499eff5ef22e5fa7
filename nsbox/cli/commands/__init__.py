"""Each module defines one subcommand of `nsbox`. `nsbox.cli.dispatch` lists them."""
