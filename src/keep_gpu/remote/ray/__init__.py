"""Holds on a Ray cluster."""
