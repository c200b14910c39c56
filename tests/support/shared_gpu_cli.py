"""The command line, for launching more processes than there are GPUs.

NCCL refuses two processes of one machine on one GPU, so each poses as a machine of its own, joined over loopback.
"""

import os

os.environ |= {
    "NCCL_HOSTID": f"machine-{os.environ['RANK']}",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "LOCAL_RANK": "0",
    "LOCAL_WORLD_SIZE": "1",
}

from grpo_recipes.cli import main

main()
