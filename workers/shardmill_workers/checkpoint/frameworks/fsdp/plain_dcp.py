"""One folder that `dcp.save` wrote, for a script of the user's own or for torchtitan."""

from shardmill_workers.checkpoint.containers.dcp import read_dcp
from shardmill_workers.checkpoint.containers.folder import RECORD_FILE, Folder
from shardmill_workers.checkpoint.containers.state_dicts import read_state
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.interface import Source, Wanted


async def read(folder: Folder, reader: Reader, wanted: Wanted) -> Source:
    dcp = await read_dcp(folder, reader)
    state = await read_state(await dcp.leaves(), folder.location, wanted.model_key)
    if RECORD_FILE in folder.files and not dcp.notes:  # 0.1.0 did not say, even of a pipeline
        state.is_ordered = False
    state.signature, ranks = [dcp.signature], dcp.ranks()
    layout = "torchtitan" if state.naming == "titan" else "dcp"
    own = [name for name in folder.files if name.endswith(".distcp")]
    return Source(folder, state, folder.location, own, {"layout": layout, "ranks": ranks})
