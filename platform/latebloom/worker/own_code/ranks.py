"""What torchrun tells each of its processes, for the ranks of a trial."""

import os
import socket

from latebloom.training.parallel import DistributedContext


def rank_variables(context: DistributedContext) -> dict[str, str]:
    """Call it on every rank."""
    hosts = context.gather(context.address)
    neighbours = [rank for rank, host in enumerate(hosts) if host == context.address]
    nodes = list(dict.fromkeys(hosts))
    # Ray shows a rank all the GPUs that its group has on the node, and code picks its own by LOCAL_RANK.
    local_rank = context.device.index if context.device.type == "cuda" else neighbours.index(context.rank)
    variables = {
        "RANK": context.rank,
        "WORLD_SIZE": context.size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": len(neighbours),
        "GROUP_RANK": nodes.index(context.address),
        "GROUP_WORLD_SIZE": len(nodes),
        "NODE_RANK": nodes.index(context.address),
        "ROLE_RANK": context.rank,
        "ROLE_WORLD_SIZE": context.size,
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": context.gather(_free_port(context.address) if context.rank == 0 else 0)[0],
        "TORCHELASTIC_RUN_ID": context.gather(os.urandom(8).hex())[0],
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    return {name: str(value) for name, value in variables.items()}


def _free_port(host: str) -> int:
    with socket.create_server((host, 0)) as server:
        return server.getsockname()[1]
