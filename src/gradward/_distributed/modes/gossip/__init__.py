"""Gossip: each rank mixes its weights with its neighbours', and there is no global step."""
