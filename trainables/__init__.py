"""The shipped tasks, written against the public interface alone."""
