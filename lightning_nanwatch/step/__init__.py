"""The names under which release 0.1.0 documented its extension recipe, and that its pickles hold."""
