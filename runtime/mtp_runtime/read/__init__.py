"""Reads each checkpoint layout into the one form that `schema` describes."""
