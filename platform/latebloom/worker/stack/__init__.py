"""A worker that has several trials open, and trains those that are alike as one stack."""
