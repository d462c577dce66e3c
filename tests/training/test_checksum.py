import shutil

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fp8train.parallel.devices import local_mesh
from fp8train.runs.checkpoint.checksum import checksum
from fp8train.runs.checkpoint.inventory import find_damage, write_inventory
from tests.helpers import ROOT, snapshot

X = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)
jitted = jax.jit(checksum)


@given(st.integers(0, X.size - 1), st.integers(0, 31))
def test_any_flipped_bit_changes_it(index, bit):
    flipped = X.copy()
    flipped.view(np.uint32).flat[index] ^= np.uint32(1 << bit)
    assert jitted(flipped) != jitted(X)


def test_order_matters_and_the_mesh_does_not():
    assert jitted(X[::-1]) != jitted(X)
    spread = jax.NamedSharding(local_mesh((4, 2)), jax.P("data", "model"))
    assert jitted(jax.device_put(X, spread)) == jitted(X)


def test_damage_to_any_file_of_a_checkpoint_is_noticed(tmp_path):
    checkpoint = shutil.copytree(ROOT / "tests/fixtures/format_1/run/checkpoints/4", tmp_path / "4")
    assert find_damage(checkpoint) is None  # It has no list.
    write_inventory(checkpoint)
    for path, whole in snapshot(checkpoint).items():
        middle = len(whole) // 2
        flipped = whole[:middle] + bytes([whole[middle] ^ 1 if whole else 0]) + whole[middle + 1 :]
        for damaged in {flipped, whole[:middle]} - {whole}:
            path.write_bytes(damaged)
            assert find_damage(checkpoint), path
        path.unlink()
        assert path.name == "files.json" or "is missing" in find_damage(checkpoint)
        path.write_bytes(whole)
    assert find_damage(checkpoint) is None
