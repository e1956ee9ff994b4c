"""How the job is started: shell and Slurm scripts, .env files, launchers' flags, and variables."""
