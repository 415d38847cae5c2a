"""The forward passes of the heads that are not MTP's, written once over a back end's operations."""
