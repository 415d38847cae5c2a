"""What a researcher can replace in a round: drafters, verifiers and depth policies; and sampling."""
