"""Arms that an outside server runs, through OpenAI's routes."""
