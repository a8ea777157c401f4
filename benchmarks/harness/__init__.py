"""Running contenders in turn, and reporting what they reached."""
