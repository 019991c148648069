"""The sweep file: its schema, search spaces and overrides."""
