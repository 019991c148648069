"""A task and MLflow tracking for a user's own Ray Tuner."""
