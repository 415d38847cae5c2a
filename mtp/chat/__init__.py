"""The Qwen chat dialect: messages to a prompt, and tokens back to reasoning, text and tool calls."""
