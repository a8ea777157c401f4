"""A mix in TensorFlow's adapter."""

import shardkit
from shardkit.tensorflow import dataset
from tests.write.folders import convert


def test_a_shuffled_mix_uses_up_a_source_before_it_repeats_any_of_it(tmp_path):
    for name, numbers in (("few", range(5)), ("many", range(100, 140))):
        convert([{"x": number} for number in numbers], tmp_path / name)
    mixed = shardkit.mix([tmp_path / "few", tmp_path / "many"], [0.5, 0.5], samples=40)
    few = [x for batch in dataset(mixed, 8, shuffle=True).as_numpy_iterator() for x in batch["x"].tolist() if x < 100]
    assert [sorted(few[start : start + 5]) for start in range(0, 20, 5)] == [[0, 1, 2, 3, 4]] * 4
