"""The callback interface, and the callbacks that ship with it."""
