"""Workers on Ray: Tune places and watches them, and Train starts each group of ranks."""
