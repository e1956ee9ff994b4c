"""Secure aggregation: workers mask their rows within groups, and the server judges the groups' sums."""
