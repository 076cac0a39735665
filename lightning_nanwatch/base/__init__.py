"""Small things that know nothing of a step."""
