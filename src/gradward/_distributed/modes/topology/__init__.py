"""Other ways to join a job's ranks: groups within groups, and gossip between neighbours.

`plans`, `spec`, `tolerance`              who meets whom, how that is typed, and what it withstands
`council`, `ascent`, `neighbourhood`      the decisions, with no I/O: the same in a job and in the arena
`relay`, `edge`, `side_groups`            the traffic
`tree_guard`, `gossip_guard`, `protect`   what a training script gets
"""
