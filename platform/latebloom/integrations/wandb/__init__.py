"""Converting W&B sweep files."""
