"""Planners and placements: arrays in, arrays out."""
