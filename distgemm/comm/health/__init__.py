"""This package detects failed peers and mismatched collectives."""
