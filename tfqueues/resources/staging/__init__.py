"""Barriers and staging areas."""
