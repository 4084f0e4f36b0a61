"""Which weights Muon orthogonalizes, and as which matrices."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from keras_opt._config.matrix_selection import get_matrix_shape, select_hidden_matrices
from keras_opt._config.weight_identity import WeightIdentity, identify_weights
from tests.support.assertions import assert_bitwise_equal
from tests.support.training import allow_fallback, create_model, read_values

layers = keras.layers


def get_matrix_shapes(optimizer, variables):
    """Builds `optimizer`, and returns the matrices of each orthogonalized variable by path."""
    optimizer.build(variables)
    weights = optimizer.fused_state.store.weights
    assert [x is None for x in optimizer.adam_velocities] == [
        weight.rule.matrix_shape is not None for weight in weights
    ]
    return {x.path: x.rule.matrix_shape for x in weights if x.rule.matrix_shape is not None}


@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "Xception", "ConvNeXtTiny"])
def test_applications_select_hidden_kernels_by_layer_type(name):
    with keras.StatelessScope(initialize_variables=False):
        model = getattr(keras.applications, name)(weights=None)
    # The optimizer cannot see the layers, so their types are an independent reference.
    expected, pending = set(), list(model.layers[:-1])
    for layer in pending:
        pending += getattr(layer, "layers", [])
        if isinstance(layer, layers.SeparableConv2D):
            expected.add(layer.pointwise_kernel.path)
        elif isinstance(layer, layers.Dense | layers.Conv2D) and getattr(layer, "groups", 1) == 1:
            expected.add(layer.kernel.path)
    weights = identify_weights(model.trainable_variables)
    selected = select_hidden_matrices(weights, excludes_embeddings=True)
    assert {x.path for x, flag in zip(weights, selected, strict=True) if flag} == expected
    assert len(expected) > 30


# The names and axis orders of keras-hub 0.34.
@pytest.mark.parametrize(
    ("path", "shape", "expected"),
    [
        ("self_attention/query/kernel", (768, 12, 64), (1, 768, 768)),
        ("self_attention/query/bias", (12, 64), None),
        ("self_attention/attention_output/kernel", (12, 64, 768), (1, 768, 768)),
        ("self_attention/key/kernel", (4096, 8, 128), (1, 4096, 1024)),
        ("attention/key_dense/kernel", (2048, 1, 64), (1, 2048, 64)),
        ("self_attention/query_key_value/kernel", (512, 8, 192), (1, 512, 1536)),
        ("attention/query/kernel", (8, 2048, 256), (8, 2048, 256)),
        ("attention/key/kernel", (1, 2048, 256), (1, 2048, 256)),
        ("experts/expert_feedforward_gate_dense", (8, 512, 1792), (8, 512, 1792)),
        ("experts/gate_up_proj", (8, 512, 1024), (8, 512, 1024)),
        ("experts/gate_up_proj_bias", (8, 1024), None),
        ("token_embedding/embeddings", (32000, 768), None),
        ("token_embedding/reverse_embeddings", (768, 32000), None),
        ("rel_embedding/rel_embedding", (512, 768), None),
        ("self_attention/embeddings", (32, 12), None),
        ("vit_patching_and_embedding/class_token", (1, 1, 768), None),
        ("xlnet_encoder_0/segment_encoding", (2, 12, 64), None),
        ("xlnet_encoder_0/content_attention_bias", (12, 64), None),
    ],
)
def test_keras_hub_layouts(path, shape, expected):
    weights = [WeightIdentity(f"model/{path}", shape), WeightIdentity("head/kernel", (768, 10))]
    is_selected, is_head_selected = select_hidden_matrices(weights, excludes_embeddings=True)
    assert (get_matrix_shape(weights[0]) if is_selected else None) == expected
    assert is_head_selected == (expected is None)


def test_sequence_layers():
    model = keras.Sequential(
        [
            keras.Input((5,), dtype="int32"),
            layers.Embedding(20, 8, name="table"),
            layers.Conv1D(12, 3, name="conv"),
            layers.DepthwiseConv1D(3, name="filter"),
            layers.LSTM(4, name="lstm"),
            layers.Dense(1, name="head"),
        ],
        name="embedding_model",
    )
    shapes = get_matrix_shapes(keras_opt.Muon(), model.trainable_variables)
    assert {path.removeprefix("embedding_model/"): x for path, x in shapes.items()} == {
        "conv/kernel": (1, 24, 12),
        "lstm/lstm_cell/kernel": (1, 12, 16),
        "lstm/lstm_cell/recurrent_kernel": (1, 4, 16),
    }
    shapes = get_matrix_shapes(keras_opt.Muon(exclude_embeddings=False), model.trainable_variables)
    assert shapes["embedding_model/table/embeddings"] == (1, 20, 8)


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        ({}, {}, ["first", "second"]),
        ({"matrix_selection": "keras"}, {}, ["first", "second", "head"]),
        ({"exclude_layers": "second"}, {}, ["first"]),
        ({"exclude_layers": ("first", "sec.nd")}, {"orthogonalize": True}, ["first"]),
        ({}, {"orthogonalize": False}, ["second"]),
        ({}, {"lazy": True}, ["second"]),
    ],
)
def test_arguments_and_options_change_selection(arguments, options, expected):
    optimizer = keras_opt.Muon(**arguments)
    optimizer.set_weight_options(var_names="first/kernel", **options)
    shapes = get_matrix_shapes(optimizer, create_model().trainable_variables)
    assert list(shapes) == [f"net/{name}/kernel" for name in expected]


@allow_fallback
def test_subclass_can_override_selection_hook():
    class SkipsFirstLayer(keras_opt.Muon):
        def _should_use_adamw(self, variable):
            return "first" in variable.path or super()._should_use_adamw(variable)

    shapes = get_matrix_shapes(SkipsFirstLayer(), create_model().trainable_variables)
    assert list(shapes) == ["net/second/kernel"]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [((4,), {}, "Cannot orthogonalize 'w"), ((4, 4), {"lazy": True}, "'w.* `lazy`")],
)
def test_impossible_orthogonalization_raises(shape, options, message):
    optimizer = keras_opt.Muon()
    optimizer.set_weight_options(orthogonalize=True, **options)
    with pytest.raises(ValueError, match=message):
        optimizer.build([tf.Variable(tf.zeros(shape), name="w")])


def test_other_optimizers_reject_orthogonalize():
    with pytest.raises(ValueError, match="`orthogonalize`"):
        keras_opt.AdamW().set_weight_options(orthogonalize=True)


@pytest.mark.parametrize(
    ("last_path", "expected"),
    [("block_1/output/kernel", True), ("block_0/output_1/kernel", False), ("head/kernel", False)],
)
def test_last_kernel_of_repeated_block_is_hidden(last_path, expected):
    weights = [WeightIdentity(f"model/{x}", (8, 8)) for x in ("block_0/output/kernel", last_path)]
    assert select_hidden_matrices(weights, excludes_embeddings=True) == [True, expected]


@keras.saving.register_keras_serializable("test_matrix_selection")
class ThreeLayerModel(keras.Model):
    """Loading renumbers the automatic names of its layers."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [layers.Dense(4) for _ in range(3)]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def list_kernel_choices(optimizer):
    weights = optimizer.fused_state.store.weights
    return [x.rule.matrix_shape is not None for x in weights if "kernel" in x.path]


def test_excluded_layer_keeps_its_rule_after_renumbering(tmp_path):
    model, x = ThreeLayerModel(), np.ones((8, 4))
    model(x)
    model.compile(keras_opt.Muon(exclude_layers=[model.stack[0].name + "/"]), "mse")
    model.train_on_batch(x, x)
    model.save(tmp_path / "model.keras")
    optimizer = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert list_kernel_choices(optimizer) == [False, True, False]
    assert_bitwise_equal(read_values(optimizer.variables), read_values(model.optimizer.variables))
    assert list_kernel_choices(keras_opt.fuse(optimizer, clipnorm=1.0)) == [False, True, False]


def test_hidden_kernel_keeps_its_rule_after_head_is_frozen():
    variables = [keras.Variable("ones", (4, 4), name=f"{x}_kernel") for x in ("a", "b", "head")]
    optimizer = keras_opt.Muon()
    optimizer.build(variables)
    config = json.loads(json.dumps(optimizer.get_config()))
    for changes, expected in ({}, [True, True]), ({"exclude_layers": ["a_"]}, [False, False]):
        optimizer = keras_opt.Muon.from_config(config | changes)
        optimizer.build(variables[:2])
        assert list_kernel_choices(optimizer) == expected


def test_variable_for_constant_argument_is_rejected():
    with pytest.raises(ValueError, match="`rms_rate` must be a number"):
        keras_opt.Muon(rms_rate=tf.Variable(0.2))
