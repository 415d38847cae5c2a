"""`mtp serve`: an OpenAI-compatible server."""
