"""latebloom inside other libraries."""
