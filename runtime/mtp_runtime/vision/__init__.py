"""Images as input: from their files to the rows that stand in for their tokens."""
