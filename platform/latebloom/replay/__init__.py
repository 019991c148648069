"""Runs schedulers and samplers on recorded learning curves, with no training."""
