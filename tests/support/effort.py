"""Measures work in lines of Python run, which is the same on a fast machine and on a slow or busy one."""

import sys


def lines_run(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count
