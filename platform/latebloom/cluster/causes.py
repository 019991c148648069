"""Why a worker was lost, in one line, from Ray's many."""


def cause(told: str) -> str:
    if "OutOfMemoryError" in told or "low on memory" in told:
        return "Ray killed the worker because its node was out of memory."
    if "node" in told and ("died" in told or "dead" in told) and "worker process has died" not in told:
        return "its node died."
    if "ActorDiedError" in told or "actor died" in told or "ActorUnavailableError" in told:
        return "the worker's process died or was killed."
    return told.strip().rpartition("\n")[2][-500:]
