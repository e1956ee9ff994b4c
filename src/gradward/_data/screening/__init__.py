"""Finds bad and planted samples among arrays in memory."""
