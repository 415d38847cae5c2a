"""`mtp-bench`, for a caller that knows only the interpreter."""

from . import main

main()
