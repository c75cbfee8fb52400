"""Runs jobs on a Ray cluster of two nodes with two CPUs each, all on loopback."""

import os
import secrets
import sys
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as home:
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks cloud metadata services
    os.environ.update(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    from jobs import run_jobs
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(
                num_cpus=2, node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=2**27
            )
        os.environ["SET_AFTER_THE_CLUSTER_STARTED"] = "yes"
        run_jobs(sys.argv[1], **{"launcher": "ray", "launcher.address": cluster.address})
    finally:
        cluster.shutdown()
