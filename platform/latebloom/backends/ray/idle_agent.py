"""The program that stands in for a node's dashboard agent. A raylet ends when its agent does, so this just lasts."""

import os
import time

if __name__ == "__main__":
    raylet = int(os.environ["RAY_RAYLET_PID"])
    while os.getppid() == raylet:
        time.sleep(0.2)
