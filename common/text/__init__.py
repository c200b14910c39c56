"""Conversations to token ids and back: chat templates, reasoning channels and tool calls."""
