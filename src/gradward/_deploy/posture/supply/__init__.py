"""What the job installs, and whether its code is what was signed."""
