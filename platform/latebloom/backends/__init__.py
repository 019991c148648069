"""Where workers run. Each backend implements `latebloom.search.backend.Backend`."""
