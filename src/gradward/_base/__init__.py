"""What every area shares: errors, events, durable file writes, signing keys, option parsing and text.

Nothing here imports torch or another part of gradward. Import from the module that defines the name.
"""
