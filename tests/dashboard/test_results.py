"""The results of other frameworks' checkpoints, of datasets, and of a comparison."""

import pytest
from safetensors.numpy import load_file, save_file

from tests.dashboard.pages import DATA, card, expect, fact
from tests.support.datasets import write_dataset

CHECKPOINT = DATA / "gpt2-z3-dp2/checkpoint"


def show(page, job):
    page.goto(f"/jobs/{job.id}")
    return job


@pytest.mark.parametrize(
    ("options", "lost", "rank"),
    [({"format": "verl", "dp": 3}, "*_rank_1.pt", 1), ({"format": "dcp"}, "__0_*.distcp", 0)],
    ids=["verl", "dcp"],
)
def test_inspect_draws_the_ranks_of_other_frameworks(page, daemon, options, lost, rank):
    folder = daemon.folder / options["format"]
    made = daemon.run("convert", source=CHECKPOINT, destination=folder, **options)
    assert made.error is None
    job, layout = show(page, daemon.run("inspect", source=folder)), card(page, "Layout")
    expect(fact(layout, "Framework")).to_have_text(job.result["framework"])
    expect(layout.locator(".shards rect.data")).to_have_count(len(job.result["ranks"]))
    for file in list(folder.rglob(lost)):
        file.unlink()
    show(page, daemon.run("inspect", source=folder))
    missing = layout.locator(".shards li", has_text="file missing")
    expect(missing).to_have_text([f"rank {rank}file missing"])


def test_a_dataset_is_not_taken_for_a_checkpoint(page, daemon):
    write_dataset(daemon.folder / "tokens", [[7] * 3] * 8)
    show(page, daemon.run("inspect", source="tokens"))
    expect(fact(card(page, "Dataset"), "Tokens")).to_have_text("24")
    expect(card(page, "Layout")).to_have_count(0)


def test_verify_says_how_far_a_tensor_differs(page, daemon):
    daemon.run("convert", source=CHECKPOINT, destination="weights", format="safetensors")
    tensors = load_file(file := daemon.folder / "weights/model.safetensors")
    tensors[name := min(tensors)] += 0.5
    save_file(tensors, file, {"format": "pt"})
    show(page, daemon.run("verify", source=CHECKPOINT, converted="weights"))
    cells = card(page, "Different").locator("tbody td")
    expect(cells).to_have_count(3)
    assert name in cells.first.text_content() and cells.nth(1).text_content() == "0.5"
