"""Completes the head of `cluster.yaml` with values that exist only after `ray up` has launched it.

    python -m tuner.jobs.aws_head BOOTSTRAP_CONFIG EXPORTS_FILE

It needs only the EC2 permissions of the role that `ray up` gives the head.
"""

import json
import sys
from pathlib import Path
from typing import Any

import boto3

from tuner.atomic_io import write_atomically

CHECKPOINT_DIRECTORY = "/mnt/checkpoints"


def configure_head(config_path: Path, exports_path: Path) -> None:
    config = json.loads(config_path.read_bytes())
    ec2 = boto3.resource("ec2", region_name=config["provider"]["region"])
    head_filters = [
        {"Name": "tag:ray-cluster-name", "Values": [config["cluster_name"]]},
        {"Name": "tag:ray-node-type", "Values": ["head"]},
    ]
    heads = list(ec2.instances.filter(Filters=head_filters))
    (head,) = (instance for instance in heads if instance.state["Name"] == "running")

    _resolve_images(config, head.image_id)
    write_atomically(config_path, json.dumps(config).encode())
    write_atomically(exports_path, _format_nfs_exports(config, ec2).encode())
    for instance in heads:
        if instance.state["Name"] in ("stopping", "stopped"):
            print(
                f"WARNING: this cluster has another head, {instance.id}, which is stopped. Its "
                "studies are on its disk. See 'If ray up replaces the head' in docs/clusters.md."
            )


def _resolve_images(config: dict[str, Any], head_image_id: str) -> None:
    """Workers get the head's image: its role lacks `ssm:GetParameters`, which an alias needs."""
    node_types = config["available_node_types"]
    head_type = node_types[config["head_node_type"]]
    for node_type in node_types.values():
        node_config = node_type["node_config"]
        if (
            node_type is not head_type
            and node_config["ImageId"] == head_type["node_config"]["ImageId"]
        ):
            node_config["ImageId"] = head_image_id


def _format_nfs_exports(config: dict[str, Any], ec2: Any) -> str:
    """The line of /etc/exports that admits only the subnets in which workers are launched."""
    subnet_ids = set()
    for name, node_type in config["available_node_types"].items():
        if name != config["head_node_type"]:
            subnet_ids.update(node_type["node_config"]["SubnetIds"])
    subnets = ec2.subnets.filter(SubnetIds=sorted(subnet_ids))
    clients = sorted(f"{subnet.cidr_block}(rw,sync)" for subnet in subnets)
    return f"{CHECKPOINT_DIRECTORY} {' '.join(clients)}\n"


if __name__ == "__main__":
    configure_head(Path(sys.argv[1]), Path(sys.argv[2]))
