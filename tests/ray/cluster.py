"""A Ray cluster of several nodes on this machine."""

from contextlib import contextmanager, suppress

import psutil

from tests.ray.isolation import is_isolated
from tests.support.services import environment

# Ray's own defaults take about 20 seconds to give a node up.
QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 1500,
    "health_check_failure_threshold": 4,
}


class RayCluster:
    """A head without CPUs, on which drivers run, and the worker nodes that are added to it."""

    def __init__(self):
        assert is_isolated(), "start Ray through tests.ray.isolation"
        from ray.cluster_utils import Cluster

        self._cluster = Cluster(shutdown_at_exit=False)
        self.head = self._cluster.add_node(
            num_cpus=0,
            include_dashboard=False,
            node_ip_address="127.0.0.1",
            _system_config=QUICK_HEALTH_CHECKS,
        )
        self.address = self._cluster.address

    def add_node(self, cpus=1, **variables):
        with environment(variables):
            return self._cluster.add_node(num_cpus=cpus, node_ip_address="127.0.0.1")

    @staticmethod
    def raylet(node):
        return psutil.Process(node.all_processes["raylet"][0].process.pid)

    @staticmethod
    def process_ids(node):
        return [info.process.pid for infos in node.all_processes.values() for info in infos]

    def kill(self, node):
        """As a power cut would: the node's workers get no chance to say anything."""
        raylet = self.raylet(node)
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.remove_node(node, allow_graceful=False)

    def shut_down(self):
        for node in list(self._cluster.worker_nodes):
            self.kill(node)
        if self._cluster.head_node is not None:
            self.kill(self.head)
        self._cluster.shutdown()


@contextmanager
def ray_cluster():
    cluster = RayCluster()
    try:
        yield cluster
    finally:
        cluster.shut_down()
