"""Parses host names and classifies addresses, for both the policy and the gateway."""
