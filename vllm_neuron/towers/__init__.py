"""One adapter for each family of towers, which turn media into vectors that stand for tokens."""
