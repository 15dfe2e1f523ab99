"""Trains a stack of networks that differ only in λ. Arrays in, arrays out."""
