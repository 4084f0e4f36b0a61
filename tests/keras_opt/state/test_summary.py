"""The table and the totals of `summary`."""

import re

import keras
import pytest

import keras_opt
from tests.support import replicas
from tests.support.training import create_optimizer, create_variables


def read_summary(optimizer):
    """Returns the cells of each weight's row by column, and the other lines."""
    texts = []
    optimizer.summary(print_fn=texts.append)
    (text,) = texts
    lines = [re.split(r"  +", line) for line in text.splitlines() if not line.startswith("--")]
    header, *rows = (cells for cells in lines if len(cells) > 1)
    table = {cells[0]: dict(zip(header[1:], cells[1:], strict=True)) for cells in rows}
    return table, [cells[0] for cells in lines if len(cells) == 1]


def test_rows_show_rule_decay_options_and_state():
    weights = create_variables([(64, 80), (5,), (3,), ()], ["bfloat16", *["float32"] * 3])
    weights[3].overwrite_with_gradient = True
    optimizer = create_optimizer("adamw", state_dtype="int8")
    optimizer.exclude_from_weight_decay(weights[1:2])
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    optimizer.set_weight_options(weights[2:3], weight_decay=schedule, l2=0.25, lazy=True)
    optimizer.build(weights)
    table, lines = read_summary(optimizer)
    # An int8 slot has one byte for each element and one for each block of 256.
    state_bytes = 2 * (5120 + 20) + 4 * 5120
    assert table["w0"] == {
        "Shape": "(64, 80)",
        "Dtype": "bfloat16",
        "Rule": "AdamW",
        "Decay": "0.1",
        "Options": "-",
        "State": "momentum, velocity: int8; master: float32",
        "State bytes": f"{state_bytes:,}",
    }
    assert (table["w1"]["Decay"], table["w1"]["State"]) == (
        "excluded",
        "momentum, velocity: float32",
    )
    assert (table["w2"]["Decay"], table["w2"]["Options"]) == ("CosineDecay", "lazy=True, l2=0.25")
    assert (table["w3"]["Rule"], table["w3"]["State bytes"]) == ("overwrite", "0")
    assert lines[1:4] == [
        "Parameters: 5,129 in 4 weights",
        "Weights: 10,276 bytes (10.04 KiB)",
        f"Optimizer state: {state_bytes + 64:,} bytes (30.10 KiB)",
    ]


@pytest.mark.parametrize(
    ("dtype", "arguments", "expected"),
    [
        ("float32", {}, 16),
        ("float32", {"use_ema": True, "gradient_accumulation_steps": 2}, 24),
        ("bfloat16", {"state_dtype": "int8"}, 10.01),
        ("bfloat16", {"state_dtype": "int8", "master_weight_bits": 24}, 7.01),
        ("bfloat16", {"state_dtype": "int8", "master_weight_bits": 16}, 6.01),
    ],
    ids=str,
)
def test_bytes_a_parameter(dtype, arguments, expected):
    optimizer = create_optimizer("adamw", **arguments)
    optimizer.build(create_variables([(64, 80)], dtype))
    assert read_summary(optimizer)[1][-1].endswith(f": {expected:.2f}")


def test_rows_show_the_storage_of_each_weight():
    optimizer = create_optimizer("lion", state_dtype="bfloat16", master_weight_bits=24)
    optimizer.set_weight_options(var_names="w1", state_dtype="float32")
    optimizer.build(create_variables([(4,), (4,)], ["float16", "float32"]))
    assert [(row["Options"], row["State"]) for row in read_summary(optimizer)[0].values()] == [
        ("master_weight_bits=24", "momentum: bfloat16; master: int8"),
        ("state_dtype=float32", "momentum: float32"),
    ]


def read_columns(optimizer, shapes, *columns):
    optimizer.build(create_variables(shapes))
    return [tuple(row[name] for name in columns) for row in read_summary(optimizer)[0].values()]


def test_muon_shows_the_rule_and_decay_of_each_weight():
    optimizer = keras_opt.Muon(weight_decay=0.5, adam_weight_decay=0.25)
    optimizer.set_weight_options(var_names="w0", orthogonalize=True)
    assert read_columns(optimizer, [(4, 6), (6,)], "Rule", "Decay", "State") == [
        ("Muon", "0.5", "momentum: float32"),
        ("MuonAdam", "0.25", "momentum, velocity: float32"),
    ]


def test_adafactor_counts_only_rows_and_columns():
    assert read_columns(keras_opt.Adafactor(), [(4, 6), (6,)], "State", "State bytes") == [
        ("row_velocity[4], column_velocity[6]: float32", "40"),
        ("velocity: float32", "24"),
    ]


def test_rowwise_slot_shows_its_shape():
    optimizer = keras_opt.Adam(state_dtype="bfloat16")
    optimizer.set_weight_options(var_names="w0", rowwise=True)
    assert read_columns(optimizer, [(4, 6)], "Rule", "State", "State bytes") == [
        ("RowwiseAdam", "momentum: bfloat16; velocity[4]: float32", "64")
    ]


def test_wrapper_under_a_strategy_counts_one_replica(mirrored_strategy):
    expected_table, expected_lines = read_summary(replicas.create_optimizer_and_weights("lazy")[0])
    with mirrored_strategy.scope():
        optimizer, _ = replicas.create_optimizer_and_weights("lazy")
    table, lines = read_summary(optimizer)
    assert (table, lines[1:-2]) == (expected_table, expected_lines[1:-1])
    assert lines[-2:] == ["Each replica holds its own copy of these.", "Loss scale: dynamic (8)"]


def test_wrapper_prints_each_member(capsys):
    members = keras.optimizers.OptimizerMap(keras_opt.SGD(), {"w1": keras_opt.Lion()})
    optimizer = keras_opt.LossScaleOptimizer(keras.optimizers.MultiOptimizer(members))
    optimizer.build(create_variables([(2,), (3,)]))
    optimizer.summary()
    rows = re.findall(r"^(w\d) .* float32 +(\w+) ", capsys.readouterr().out, re.MULTILINE)
    assert rows == [("w1", "Lion"), ("w0", "SGD")]


def test_invalid_use_raises():
    optimizer = keras_opt.Adam()
    with pytest.raises(ValueError, match="`summary` needs a built optimizer"):
        optimizer.summary()
    optimizer.build(create_variables())
    with pytest.raises(TypeError, match="`print_fn` must be a callable"):
        optimizer.summary(80)
