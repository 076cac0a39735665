"""One feature a file or folder. Each takes part through the roles of ``guard/plugins.py``, and imports no other."""
