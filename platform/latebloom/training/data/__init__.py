"""From a task's datasets to each rank's batches."""
