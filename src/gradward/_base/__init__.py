"""What every area shares: errors, events, durable file writes, signing keys, option parsing and text.

Nothing here imports another part of gradward, and only `torch_compat` imports torch. Import from the module
that defines the name.
"""
