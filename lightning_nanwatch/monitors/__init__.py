"""Listeners that look, and never change the run."""
