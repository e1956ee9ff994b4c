"""Tests for poison in chats, preference pairs and documents. Each sees one window of a corpus at a time."""
