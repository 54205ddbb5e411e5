import numpy as np
import pytest

TINY_SETTINGS = """
[settings]
width = 8
image_size = 8
batch_size = 4
steps = 2
"""
DEMO_TASK = '[tasks]\ndemo = { source = "digits", target = "digits_photo" }\n'


@pytest.fixture
def write_sweep(tmp_path):
    def write_sweep(text, name="sweep.toml"):
        (tmp_path / name).write_text(text, "utf-8")
        return str(tmp_path / name)

    return write_sweep


@pytest.fixture
def array_task(tmp_path):
    generator = np.random.default_rng(0)
    for name, count in (("source", 20), ("target", 19), ("test", 17)):  # coprime sizes, so that accuracies differ
        images = generator.integers(0, 256, (count, 8, 8, 3), np.uint8)
        np.savez(tmp_path / name, images=images, labels=generator.permutation(count) % 2)
    return '[tasks.a]\nsource = "source.npz"\ntarget = "target.npz"\n'
