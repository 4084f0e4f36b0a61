"""The int8 state format."""

import numpy as np
import pytest

from tf_ops.step import ADAM, decode_int8, encode_int8


@pytest.mark.parametrize(("slot", "binades"), [(0, 14), (1, 30)])
def test_int8_encoding_matches_documented_format(slot, binades):
    """Decodes the bytes as docs/saving-memory.md describes them."""
    rng = np.random.default_rng(0)
    x = np.float32(2 ** rng.uniform(-binades, 0, 600) * (1 if slot else rng.choice([-1, 1], 600)))
    x[5] = 0
    state = encode_int8(x, ADAM, ADAM.slot_names[slot], False).numpy().view(np.uint8).astype(int)
    codes, exponents = state[:600], np.repeat(state[600:], 256)[:600]
    magnitude = codes if slot else codes & 127
    decoded = (
        (magnitude > 0)
        * (1 + (magnitude & 7) / 8)
        * 2.0 ** ((magnitude >> 3) - (31 if slot else 15) + exponents - 127)
    )
    decoded *= 1 if slot else 1 - 2 * (codes >> 7)
    assert len(state) == 603
    np.testing.assert_allclose(decoded, x, 1 / 16)
    np.testing.assert_array_equal(
        decode_int8(state.astype(np.int8), ADAM, ADAM.slot_names[slot], False, [600]), decoded
    )
