"""Runs a plan: trials here, in child processes or on a cluster."""
