"""A loader that ends."""

import pytest

from shardmill.loader import TokenLoader
from tests.loader.support import LENGTH, counting, workers_of


def real_numbers(batches):
    rows = (zip(b["input_ids"], b["labels"], strict=True) for b in batches)
    found = []
    for inputs, labels in (row for some in rows for row in some):
        if labels.tolist() != [-100] * LENGTH:
            assert labels.tolist() == (inputs + 1).tolist()
            found.append(int(inputs[0]) // LENGTH)
    return found


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize(
    ("ranks", "size", "micro"), [(1, 7, 7), (3, 12, 2), (2, 10, 5), (4, 64, 8)]
)
def test_every_window_comes_once_an_epoch_and_all_ranks_end_together(
    tmp_path, epochs, ranks, size, micro
):
    data = [counting(tmp_path / "a", 19), counting(tmp_path / "b", 31, 19)]
    found, options = [], {"world_size": ranks, "micro_batch_size": micro, "epochs": epochs}
    for rank in range(ranks):
        batches = list(loader := TokenLoader(data, LENGTH, size, rank=rank, **options))
        assert len(batches) == len(loader) == -(-50 * epochs // size) * size // ranks // micro
        assert all(batch["shift_labels"].equal(batch["labels"]) for batch in batches)
        found += real_numbers(batches)
    assert sorted(found) == sorted([*range(50)] * epochs)


def test_each_loop_starts_again_and_the_workers_end_with_it(data):
    with TokenLoader(data, LENGTH, 8, epochs=1, num_workers=1) as loader:
        begun = iter(loader)
        first = real_numbers([next(begun), *begun])
        assert not workers_of()
        next(iter(loader))
        assert real_numbers(loader) == first and len(first) == 50


def test_a_loaded_state_finishes_its_pass_at_any_batch_size(data):
    loader, other = (TokenLoader(data, LENGTH, size, epochs=1) for size in (8, 5))
    whole = real_numbers(loader)
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    assert real_numbers(other) == whole[8:]
    assert real_numbers(other) == whole


def test_what_has_no_epochs_says_so(tmp_path, data):
    with pytest.raises(ValueError, match="neither weights"):
        TokenLoader({data: 3, counting(tmp_path / "b", 9): 1}, LENGTH, 2, epochs=1)
    with pytest.raises(TypeError, match="pass epochs"):
        len(TokenLoader(data, LENGTH, 2))
