"""The sweep file, the loop's settings and search spaces. Imports no torch."""
