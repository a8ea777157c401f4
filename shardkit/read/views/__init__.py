"""Views: datasets that choose, join, mix or cut the samples of others."""
