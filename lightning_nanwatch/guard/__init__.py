"""The pipeline of a step: record, check, undo, diagnose, decide, report. ``guard.py`` shows it whole."""
