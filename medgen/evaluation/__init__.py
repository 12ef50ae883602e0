"""Metrics, baselines, reports and submissions."""
