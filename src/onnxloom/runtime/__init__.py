"""Planner, executor and session."""
