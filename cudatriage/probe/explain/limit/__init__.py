"""Follows an op's limit back to what the user would edit. `limit_path.py` is the way in."""
