"""Plugins that log and warn, and never change the run."""
