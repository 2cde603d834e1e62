"""One Ray node, until it is killed or its stdin ends: node.py NAME GPUS CPUS

`ray start` refuses to join a cluster while Ray is kept on loopback, and Ray's test cluster gives
all its nodes one environment. So this starts a node as the latter does, in a process of its own.
"""

import os
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

QUICK_DEATH = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,  # a dead node refuses at once; a slow one has 10 s each
}


def main(name, gpus, cpus):
    address, head = os.environ["RAY_ADDRESS"], name == "head"
    role = {"gcs_address": address}
    if head:
        role = {
            "gcs_server_port": int(address.partition(":")[2]),
            "include_dashboard": False,
            "no_monitor": True,
            "_system_config": QUICK_DEATH,
        }
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        node_name=name,
        num_gpus=int(gpus),
        num_cpus=int(cpus),
        object_store_memory=80 * 2**20,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
        **role,
    )
    node = Node(parameters, head=head)
    print(f"node {node.node_id} is up", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
