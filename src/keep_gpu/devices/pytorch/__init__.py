"""Torch, which serves either vendor."""
