"""Finds samples that share a planted trigger, without being told the class, the rate or the trigger."""
