"""The data that contenders are given, and the checks on what they deliver."""
