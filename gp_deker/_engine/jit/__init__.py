"""Turning elementwise torch formulas, and their pullbacks, into vector loops for this processor."""
