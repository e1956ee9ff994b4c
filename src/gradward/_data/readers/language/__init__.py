"""Streams language data: chats, prompts with answers, preference pairs and documents."""
