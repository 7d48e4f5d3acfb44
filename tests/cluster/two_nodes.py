"""Start a two-node Ray cluster, run a shell command beside it, and exit.

Only for new network and process namespaces: a Ray head calls cloud metadata addresses and a usage
server even with its statistics off. The nodes end with the namespace.
"""

import os
import subprocess
import sys
from pathlib import Path


def main(command):
    links = subprocess.check_output(["ip", "-oneline", "link"], text=True).splitlines()
    assert os.getpid() == 1 and all("state DOWN" in link for link in links), "not in new namespaces"
    subprocess.check_call(["ip", "link", "set", "lo", "up"])

    home = Path(os.environ["RAY_TMPDIR"]) / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        # Ray's proxy forks a server for each ray:// client, and gRPC's fork handlers now and then kill it.
        "GRPC_ENABLE_FORK_SUPPORT": "0",
    }
    subprocess.check_call(["ray", "get-auth-token", "--generate"], stdout=subprocess.DEVNULL)

    # The nodes start in another folder, so the project's files are out of their reach.
    project = Path.cwd()
    os.chdir(home)
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 200_000_000, "include_dashboard": False}
    head = node | {"gcs_server_port": 6379, "ray_client_server_port": 10001}
    cluster = Cluster(initialize_head=True, head_node_args=head, shutdown_at_exit=False)
    cluster.add_node(**node)
    os._exit(subprocess.call(command, shell=True, cwd=project, env=os.environ | {"PYTHONPATH": str(project)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
