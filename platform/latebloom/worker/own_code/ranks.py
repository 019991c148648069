"""What torchrun tells each of its processes, for the ranks of a trial."""

import os
import socket

import torch.distributed as dist

from latebloom.training.parallel import DistributedContext


def host_store(context: DistributedContext) -> dist.TCPStore | None:
    """Where a command's processes meet, which rank 0 serves as torchrun's agent would."""
    if context.rank:
        return None
    server = socket.create_server((context.address, 0))  # Left to itself, the store would listen on every interface.
    port = server.getsockname()[1]
    return dist.TCPStore(
        context.address, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
    )


def rank_variables(context: DistributedContext, store: dist.TCPStore | None = None) -> dict[str, str]:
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
        "MASTER_PORT": context.gather(store.port if store else 0)[0],
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RUN_ID": context.gather(os.urandom(8).hex())[0],
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    return {name: str(value) for name, value in variables.items()}
