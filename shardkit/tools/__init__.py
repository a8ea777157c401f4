"""What the commands other than convert do."""
