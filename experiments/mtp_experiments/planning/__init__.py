"""From a config to the arms, prompts and units of a sweep."""
