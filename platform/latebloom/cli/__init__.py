"""The `latebloom` command. Each module imports what it needs only when it runs."""
