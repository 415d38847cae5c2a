"""`mtp-bench diverge`: where two arms part, and whether rounding explains it."""
