"""Benchmarks, their baselines, cost-model predictions, and HTML reports."""
