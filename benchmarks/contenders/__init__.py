"""How each tool writes and reads. Tools are imported on first use: each is in only some environments."""
