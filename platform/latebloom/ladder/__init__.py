"""A sweep with `ladder:`: searches at several sizes, and then one run at a larger size."""
