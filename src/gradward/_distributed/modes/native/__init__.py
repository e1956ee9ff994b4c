"""The native path: the framework's own reduction runs, and the ranks exchange only summaries."""
