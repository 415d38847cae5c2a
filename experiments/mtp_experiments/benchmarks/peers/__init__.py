"""`mtp-bench peers`: this engine beside others, on one file and one machine."""
