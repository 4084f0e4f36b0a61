"""Muon's step, against stock Keras and against float64 NumPy."""

import json
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.precision import use_tensor_float_32
from tests.support.training import (
    MODES,
    allow_fallback,
    apply_gradients,
    compile_for_mode,
    create_fallback_subclass,
    create_gradients,
    create_variables,
    read_values,
    record_kernels,
    snapshot_state,
)
from tf_ops.step import matrices

pytestmark = allow_fallback
FallbackMuon = create_fallback_subclass(keras_opt.Muon)
# Two matrices share a batch at an unaligned offset, and the other shapes take AdamW in Keras.
SHAPES = [(9, 5), (5,), (9, 5), (6, 23), (), (3, 4, 5)]


@pytest.fixture(autouse=True)
def use_float32_products():
    with use_tensor_float_32(False):
        yield


def train(cls, shapes=SHAPES, mode="eager", dtype="float32", step_count=4, **arguments):
    """Returns the weights and the variables that stock Keras has too."""
    weights = create_variables(shapes, dtype)
    if issubclass(cls, keras_opt.Muon):
        arguments = {"matrix_selection": "keras", **arguments}
    optimizer = cls(**{"learning_rate": 0.05, **arguments})
    apply_gradients(optimizer, weights, create_gradients(weights, step_count), mode)
    return snapshot_state(optimizer, weights)


def orthogonalize_by_svd(matrix):
    """Applies Keras's five steps to the singular values."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / (np.linalg.norm(values) + 1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values[..., None, :] @ right


@pytest.mark.parametrize(
    ("cls", "mode"), [*((keras_opt.Muon, mode) for mode in MODES), (FallbackMuon, "graph")]
)
@pytest.mark.parametrize(
    "arguments",
    [
        {"weight_decay": 0.3, "adam_weight_decay": None, "adam_lr_ratio": 0.5, "clipnorm": 3.0},
        {"weight_decay": None, "adam_weight_decay": 0.3, "nesterov": False, "rms_rate": None},
        {"gradient_accumulation_steps": 2, "use_ema": True, "clipvalue": 0.3, "momentum": 0.5},
        {"ns_steps": 7, "muon_a": 1.5, "muon_b": -0.5, "muon_c": 0.0, "exclude_layers": ["w2"]},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_keras_selection_matches_stock(cls, mode, arguments):
    with record_kernels() as kernel_names:
        actual = train(cls, mode=mode, **arguments)
    assert ("ComputeDirections" in kernel_names) == (cls is keras_opt.Muon)
    assert_close(actual, train(keras.optimizers.Muon, **arguments), 1e-4)


@pytest.mark.parametrize("cls", [keras_opt.Muon, FallbackMuon])
@pytest.mark.parametrize(
    ("name", "shape", "matrix_shape"),
    [
        ("kernel", (7, 30), (1, 7, 30)),
        ("kernel", (12, 3, 4), (1, 12, 12)),
        ("kernel", (3, 4, 12), (1, 12, 12)),
        ("kernel", (3, 3, 4, 8), (1, 36, 8)),
        ("expert_kernel", (3, 6, 10), (3, 6, 10)),
    ],
)
def test_float64_step_matches_svd(cls, name, shape, matrix_shape):
    rng = np.random.default_rng(0)
    expected, momentum = rng.normal(size=shape), 0
    weight = keras.Variable(expected, dtype="float64", name=name)
    optimizer = cls(0.125, weight_decay=0.5)
    optimizer.set_weight_options(l2=0.25, learning_rate_scale=0.5)
    for gradient in rng.normal(size=(3, *shape)):
        optimizer.apply([tf.constant(gradient)], [weight])
        regularized = gradient + 0.5 * expected
        momentum = 0.95 * momentum + regularized
        directions = np.reshape(regularized + 0.95 * momentum, matrix_shape)
        update = np.reshape([orthogonalize_by_svd(x) for x in directions], shape)
        expected -= 0.0625 * (0.5 * expected + 0.2 * max(matrix_shape[1:]) ** 0.5 * update)
    assert_close([weight.numpy()], [expected], 1e-10)


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16)])
@pytest.mark.parametrize("magnitude", [0.0, 1e-30, 1.0, 1e15, 1e30])
def test_rank_one_gradient_gives_bounded_step(shape, magnitude):
    weight = tf.Variable(tf.zeros(shape))
    keras_opt.Muon(1.0, rms_rate=None).apply([tf.fill(shape, magnitude)], [weight])
    expected = 0.6964 if magnitude in (1.0, 1e15) else 0
    assert np.linalg.norm(weight.numpy(), 2) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_loss_scale_skips_overflow_and_unscales(mode):
    weights, reference = create_variables(SHAPES), create_variables(SHAPES)
    batches = create_gradients(weights, 2)
    optimizer = keras_opt.LossScaleOptimizer(keras_opt.Muon(0.05, global_clipnorm=1.0), 8.0)
    overflow = [batches[0][0] * np.inf, *batches[0][1:]]
    scaled = [[4 * gradient for gradient in batch] for batch in batches]
    actual = apply_gradients(optimizer, weights, [overflow, *scaled], mode)
    assert optimizer.skipped_steps.numpy() == 1
    assert_close(
        actual, apply_gradients(keras_opt.Muon(0.05, global_clipnorm=1.0), reference, batches)
    )


@pytest.mark.parametrize(
    ("dtype", "arguments", "tolerance"),
    [
        ("float16", {}, 1e-4),
        ("bfloat16", {"use_ema": True}, 1e-4),
        ("bfloat16", {"master_weight_bits": 24}, 0.01),
        ("float32", {"state_dtype": "bfloat16"}, 0.01),
        ("float32", {"state_dtype": "int8"}, 0.1),
    ],
)
def test_reduced_precision_follows_float32(dtype, arguments, tolerance):
    (weight,) = create_variables([(40, 130)], dtype)
    initial = np.float32(weight.numpy())
    reference, batches = keras.Variable(initial), create_gradients([weight], 5)
    optimizer = keras_opt.Muon(0.01, **arguments)
    apply_gradients(optimizer, [weight], batches)
    float32_batches = [[tf.cast(gradient, tf.float32)] for (gradient,) in batches]
    (expected,) = apply_gradients(keras.optimizers.Muon(0.01), [reference], float32_batches)
    error = np.linalg.norm(optimizer.master_weight(weight) - expected)
    assert error < tolerance * np.linalg.norm(expected - initial)


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_sparse_gradient_of_matrix_equals_dense_despite_lazy(mode):
    values = tf.random.stateless_normal([4, 5], [1, 2])
    sparse = tf.IndexedSlices(values, tf.constant([7, 2, 7, 0]), tf.constant([9, 5]))
    weights, reference = create_variables([(9, 5)]), create_variables([(9, 5)])
    actual = apply_gradients(keras_opt.Muon(0.05, lazy=True), weights, [[sparse]] * 2, mode)
    dense_batches = [[tf.convert_to_tensor(sparse)]] * 2
    assert_close(
        actual, apply_gradients(keras.optimizers.Muon(0.05), reference, dense_batches), 1e-4
    )


def test_missing_repeated_and_frozen_weights_match_fallback():
    def run_steps(cls):
        weights = create_variables([(9, 5)] * 4 + [(5,)])
        optimizer = cls(0.05, gradient_accumulation_steps=2, use_ema=True, matrix_selection="keras")
        optimizer.set_weight_options(weights[3:4], learning_rate_scale=0.0)
        optimizer.build(weights)
        subsets = [0, 1, 3, 4], [0, 3], [2, 4], [4]
        for indices, batch in zip(subsets, create_gradients(weights, 4), strict=True):
            optimizer.apply([batch[i] for i in indices], [weights[i] for i in indices])
        repeating = cls(0.05, use_ema=True, matrix_selection="keras")
        repeating.build(weights)
        repeating.apply(batch[:3], [weights[0], weights[1], weights[0]])
        return snapshot_state(optimizer, weights) + read_values(repeating.variables)

    assert_close(run_steps(keras_opt.Muon), run_steps(FallbackMuon), 1e-4)


@pytest.mark.parametrize(("max_elements", "batch_count"), [(45 * 5, 1), (45 * 2, 3), (1, 5)])
def test_equal_shapes_share_bounded_batches(max_elements, batch_count):
    with (
        mock.patch.object(matrices, "MAX_CPU_BATCH_ELEMENTS", max_elements),
        mock.patch.object(matrices, "MAX_GPU_BATCH_ELEMENTS", max_elements),
        record_kernels() as kernel_names,
    ):
        actual = train(keras_opt.Muon, [(9, 5)] * 5, "graph", step_count=1)
    # `tf.function` traces twice if the first call creates variables.
    assert kernel_names.count("ComputeDirections") == 2 * batch_count
    assert_close(actual, train(keras.optimizers.Muon, [(9, 5)] * 5, step_count=1), 1e-4)


@pytest.mark.parametrize("cls", [keras_opt.Muon, FallbackMuon])
def test_traced_step_follows_assigned_hyperparameters(cls):
    values = {"momentum": 0.5, "adam_weight_decay": 0.4, "weight_decay": 0.2, "adam_lr_ratio": 3.0}

    def run_steps(optimizer, mode):
        weights = create_variables(SHAPES)
        run_step = compile_for_mode(mode, lambda grads: optimizer.apply(grads, weights))
        for batch in create_gradients(weights, 2):
            run_step(batch)
            for name, value in values.items():
                setattr(optimizer, name, value)
        return read_values(weights)

    actual = run_steps(cls(0.05, matrix_selection="keras"), "graph")
    assert_close(actual, run_steps(keras.optimizers.Muon(0.05), "eager"), 1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        {"matrix_selection": "all"},
        {"ns_steps": 2.5},
        {"muon_a": float("nan")},
        {"rms_rate": -1},
        {"exclude_layers": ["("]},
        {"exclude_layers": 3},
        {"exclude_embeddings": "false"},
        {"momentum": 1.5},
    ],
    ids=str,
)
def test_invalid_argument_is_named(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}`"):
        keras_opt.Muon(**arguments)


def test_assigned_constant_applies_eagerly_and_invalidates_trace():
    weight, gradient = tf.Variable(tf.zeros([4, 4])), tf.eye(4)
    optimizer = keras_opt.Muon(1.0, weight_decay=None)
    run_step = tf.function(lambda: optimizer.apply([gradient], [weight]))
    run_step()
    optimizer.apply([gradient], [weight])
    before = weight.numpy()
    optimizer.rms_rate = 0.0
    optimizer.apply([gradient], [weight])
    assert_bitwise_equal([weight.numpy()], [before])
    with pytest.raises(tf.errors.InvalidArgumentError, match="setting_changed"):
        run_step()
    with pytest.raises(ValueError, match="`matrix_selection`"):
        optimizer.matrix_selection = "keras"


def create_attention_model(optimizer):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((3, 8))
    hidden = keras.layers.MultiHeadAttention(2, 4, name="attention")(inputs, inputs)
    hidden = keras.layers.Dense(8, "tanh", name="hidden")(hidden)
    model = keras.Model(inputs, keras.layers.Dense(8, name="head")(hidden))
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def train_model(model):
    inputs = np.random.default_rng(0).normal(size=(4, 3, 8)).astype("float32")
    for _ in range(2):
        model.train_on_batch(inputs, inputs[:, ::-1])
    return model.get_weights()


def test_saved_model_resumes_with_its_selection(tmp_path):
    optimizer = keras_opt.Muon(0.01, ns_steps=np.int64(4), exclude_layers="hidden")
    optimizer.set_weight_options(var_names="head/kernel", orthogonalize=np.True_)
    config = json.loads(json.dumps(optimizer.get_config()))
    model = create_attention_model(keras_opt.Muon.from_config(config))
    train_model(model)
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert_bitwise_equal(train_model(resumed), train_model(model))
    velocity_paths = [x.path for x in resumed.optimizer.variables if "kernel_velocity" in x.path]
    assert len(velocity_paths) == 1 and "hidden" in velocity_paths[0]


def test_weights_file_moves_to_and_from_stock(tmp_path):
    path = tmp_path / "model.weights.h5"
    source = create_attention_model(keras.optimizers.Muon(0.01))
    for optimizer in keras_opt.Muon(matrix_selection="keras"), keras.optimizers.Muon():
        train_model(source)
        source.save_weights(path)
        target = create_attention_model(optimizer)
        target.load_weights(path)
        assert_bitwise_equal(*(read_values(x.optimizer.variables) for x in (source, target)))
        source = target


@pytest.mark.parametrize("kind", ["weights", "checkpoint"])
@pytest.mark.parametrize("is_stock", [True, False])
def test_other_selection_loads_state_of_weights_with_same_rule(kind, is_stock, tmp_path):
    # Both selections give this model the same number of variables.
    optimizer = keras.optimizers.Muon() if is_stock else keras_opt.Muon(matrix_selection="keras")
    source, target = create_attention_model(optimizer), create_attention_model(keras_opt.Muon())
    train_model(source)
    with pytest.warns(UserWarning, match="attention/query/kernel.*starts afresh"):
        if kind == "weights":
            source.save_weights(tmp_path / "model.weights.h5")
            target.load_weights(tmp_path / "model.weights.h5")
        else:
            path = tf.train.Checkpoint(model=source).save(tmp_path / "checkpoint")
            tf.train.Checkpoint(model=target).restore(path).expect_partial()
    assert target.optimizer.iterations.numpy() == 2
    kept_paths = "attention_output/bias", "hidden/kernel", "hidden/bias", "head/bias"
    for index, weight in enumerate(target.trainable_variables):
        saved = source.optimizer.momentums[index].numpy()
        expected = saved if weight.path.endswith(kept_paths) else np.zeros_like(saved)
        assert_bitwise_equal([target.optimizer.momentums[index].numpy()], [expected])


def test_fuse_and_unfuse_continue_stock_run():
    weights, reference = create_variables(SHAPES[:4]), create_variables(SHAPES[:4])
    batches, optimizer = create_gradients(weights, 3), keras.optimizers.Muon(0.05, momentum=0.8)
    apply_gradients(optimizer, weights, batches[:1])
    fused = keras_opt.fuse(optimizer)
    assert (type(fused), fused.matrix_selection) == (keras_opt.Muon, "keras")
    apply_gradients(fused, weights, batches[1:2])
    actual = apply_gradients(keras_opt.unfuse(fused), weights, batches[2:])
    expected = apply_gradients(keras.optimizers.Muon(0.05, momentum=0.8), reference, batches)
    assert_close(actual, expected, 1e-4)
    with pytest.warns(UserWarning, match="starts afresh"):
        automatic = keras_opt.fuse(optimizer, matrix_selection="auto")
    with pytest.raises(ValueError, match="matrix_selection"):
        keras_opt.unfuse(automatic)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_two_replicas_match_summed_gradients(mirrored_strategy, mode):
    arguments = {"learning_rate": 0.05, "global_clipnorm": 1.0, "gradient_accumulation_steps": 2}
    with mirrored_strategy.scope():
        weights, optimizer = create_variables(SHAPES), keras_opt.Muon(**arguments)
        optimizer.build(weights)
    batches = create_gradients(weights, 4)
    run_step = compile_for_mode(
        mode, lambda grads: mirrored_strategy.run(optimizer.apply, (grads,))
    )
    for batch in batches:
        run_step(batch)
    summed = [[2 * gradient for gradient in batch] for batch in batches]
    expected = apply_gradients(keras_opt.Muon(**arguments), create_variables(SHAPES), summed)
    for replica in range(2):
        assert_close(read_values([x.value.values[replica] for x in weights]), expected)


def test_saved_model_trains_with_compiled_iteration(tmp_path):
    module = tf.Module()
    module.weight, module.optimizer = tf.Variable(tf.zeros([208, 208])), keras_opt.Muon(1.0)
    module.optimizer.build([module.weight])
    module.run_step = tf.function(
        lambda: module.optimizer.apply([tf.eye(208)], [module.weight]), []
    )
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.run_step()
    assert_close([loaded.weight], [-0.2 * 208**0.5 * orthogonalize_by_svd(np.eye(208))], 1e-4)
