"""Finds the work areas that earlier jobs and attempts have left, and reads their states."""

import asyncio
import glob
import os
import re

from shardmill_workers import storage
from shardmill_workers.pipeline import areas, documents
from shardmill_workers.pipeline.documents import Document
from shardmill_workers.pipeline.plan import Destination
from shardmill_workers.storage import locations
from shardmill_workers.storage.scope import is_allowed


async def read_state(area: str) -> Document | None:
    state = await documents.read(await storage.stat(locations.join(area, areas.STATE)))
    return state if state and re.fullmatch("[0-9a-f]{32}", str(state.get("stage"))) else None


def destination_of(state: Document, folder: str) -> Destination:
    owns = state["owns"] if state["owns"] is None else tuple(state["owns"])
    return Destination(folder, state["overwrite"], tuple(state["markers"]), owns)


def _writes_to(state: Document, output: str) -> bool:
    start = glob.escape(locations.name(output))
    return any(pattern.startswith(start) for pattern in state["owns"] or ())


async def find_areas(output: str, job: str | None) -> list[tuple[Destination, str]]:
    """Without a plan, find a job's areas, and any that are left with no job's state in them.

    `output` is the destination's folder, or a prefix of names in it. Without a `job`, find the
    areas of every job that has begun to write it.
    """
    folder, parent = await asyncio.to_thread(
        lambda: (locations.resolve(output), locations.resolve(locations.parent(output)))
    )
    candidates = {}
    beside = areas.beside(folder)
    if is_allowed(beside) and await asyncio.to_thread(os.path.isdir, beside):
        candidates[beside] = folder
    for place in (folder, parent):
        if is_allowed(place):
            candidates |= dict.fromkeys(await areas.in_folder(place), place)
    found = []
    for area, place in candidates.items():
        if (state := await read_state(area)) is None:
            found += [(Destination(place, False, (), owns=()), area)] if job else []
        elif state["job"] == job or (not job and (place == folder or _writes_to(state, output))):
            found.append((destination_of(state, place), area))
    return found
