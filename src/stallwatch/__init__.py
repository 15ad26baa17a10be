"""Supervise agent calls by inactivity."""
