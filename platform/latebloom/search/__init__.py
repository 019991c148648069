"""The driver side of a search: it turns workers' messages into events, and the plan into commands."""
