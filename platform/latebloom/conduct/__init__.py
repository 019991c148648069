"""The driver side of a search: it turns reports from workers into events, and the policy into orders."""
