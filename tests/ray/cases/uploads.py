"""One large object, uploaded by two nodes."""

from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.engines.ray_engine import RayEngine
from tests.ray.cluster import ray_cluster
from tests.support import services
from tests.support.files import read_tree
from tests.support.jobs import run
from tests.support.proxy import proxy
from tests.support.synthetic import random_state, write_zero

SHAPES = {f"layer{n}": (1000, 6000 + n) for n in range(4)}


def test_two_nodes_send_parts_of_one_object(tmp_path):
    tag = str(write_zero(tmp_path / "tag", random_state(SHAPES), [list(SHAPES)], dp=2))
    run(ConvertRequest(source=tag, destination=f"{tmp_path}/out", format="safetensors"))
    with (
        services.s3() as s3,
        services.environment(s3.variables()),
        ray_cluster() as cluster,
        proxy(s3.port, bandwidth=20e6) as first,  # too slow for one node to do it all
        proxy(s3.port, bandwidth=20e6) as second,
    ):
        for line in (first, second):
            cluster.add_node(**s3.variables(line.port))
        out = f"{s3.new_bucket()}/out"
        request = ConvertRequest(source=tag, destination=out, format="safetensors")
        run(request, engine=RayEngine(None, cluster.address))
        assert read_tree(out) == read_tree(tmp_path / "out")
        assert not s3.unfinished_uploads(out)
    for line in (first, second):
        assert any("partNumber=" in request for request in line.requests)
