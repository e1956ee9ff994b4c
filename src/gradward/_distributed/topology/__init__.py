"""How ranks are arranged in trees, gossip graphs or voting groups, and what each arrangement withstands."""
