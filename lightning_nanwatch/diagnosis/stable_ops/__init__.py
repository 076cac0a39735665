"""Stable forms: how each is recognised, computed in place of a call, and written into the source."""
