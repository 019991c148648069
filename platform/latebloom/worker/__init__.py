"""The worker side of a search: it loads the task, and trains trials on the controller's commands."""
