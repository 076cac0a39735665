"""One policy a file. A remedy proposes a plan, and ``guard/decide.py`` tries and applies it."""
