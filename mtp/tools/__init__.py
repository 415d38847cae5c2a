"""What `mtp convert`, `inspect`, `selfcheck` and `synth` do."""
