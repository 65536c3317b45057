"""Describes a schedule as a row of numbers, and estimates its time analytically."""
