"""`rowwise`: one accumulator or second moment for each row of a table."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.training import (
    apply_gradients,
    create_optimizer,
    create_variables,
    read_values,
    record_kernels,
    snapshot_state,
)
from tf_ops import step
from tf_ops._runtime import simd

# Rows that share a vector, cross the end of a strip or of a chunk, or span several strips.
SHAPES = [(2100, 1), (700, 3), (60, 4), (90, 32), (1400, 50), (7, 4, 25), (270, 257), (3, 70_001)]
# Keras rounds the learning rate and the initial accumulator to float32, so these are exact in it.
LEARNING_RATE, INITIAL_ACCUMULATOR = 2**-7, 0.25
COUPLED_DECAY, CLIP_VALUE = 0.1, 1.5


def create_rowwise_optimizer(config_name, **arguments):
    if config_name == "adagrad":
        arguments["initial_accumulator_value"] = INITIAL_ACCUMULATOR
    optimizer = create_optimizer(config_name, learning_rate=LEARNING_RATE, **arguments)
    optimizer.set_weight_options(rowwise=True)
    return optimizer


def create_sparse_gradient(shape, rng, dtype="float32"):
    indices = rng.integers(shape[0], size=max(shape[0] // 2, 3))
    values = tf.cast(rng.normal(size=(len(indices), *shape[1:])), dtype)
    return tf.IndexedSlices(values, tf.constant(indices), tf.constant(shape))


def create_batches(shapes, step_count=3, dtype="float32"):
    rng = np.random.default_rng(1)
    return [[create_sparse_gradient(s, rng, dtype) for s in shapes] for _ in range(step_count)]


def densify_batches(batches):
    return [[tf.convert_to_tensor(gradient) for gradient in batch] for batch in batches]


def compute_reference(optimizer, initial, gradients, *, is_lazy=False, coupled_decay=0):
    """Returns the weight and its row slot, computed in float64 from the rule's definition."""
    w = np.float64(initial).reshape(len(initial), -1)
    is_adagrad = isinstance(optimizer, keras_opt.Adagrad)
    m, v, v_max = np.zeros_like(w), np.zeros_like(w[:, :1]), np.zeros_like(w[:, :1])
    v += INITIAL_ACCUMULATOR if is_adagrad else 0
    steps = optimizer.gradient_accumulation_steps or 1
    for t, start in enumerate(range(0, len(gradients), steps), 1):
        g = np.zeros_like(w)
        for x in gradients[start : start + steps]:
            np.add.at(g, x.indices, np.float64(x.values).reshape(len(x.indices), -1) / steps)
        rows = g.any(1) if is_lazy else slice(None)
        limit = optimizer.clipvalue or np.inf
        g = np.clip(g[rows], -limit, limit) + coupled_decay * w[rows]
        mean_square = (g * g).mean(1, keepdims=True)
        w[rows] *= 1 - LEARNING_RATE * (optimizer.weight_decay or 0)
        if is_adagrad:
            v[rows] += mean_square
            w[rows] -= LEARNING_RATE * g / np.sqrt(v[rows] + optimizer.epsilon)
            continue
        beta_1, beta_2 = optimizer.beta_1, optimizer.beta_2
        m[rows] = beta_1 * m[rows] + (1 - beta_1) * g
        v[rows] = beta_2 * v[rows] + (1 - beta_2) * mean_square
        v_max = np.maximum(v_max, v) if optimizer.amsgrad else v
        direction = beta_1 * m[rows] + (1 - beta_1) * g if optimizer.nesterov else m[rows]
        alpha = LEARNING_RATE * np.sqrt(1 - beta_2**t) / (1 - beta_1**t)
        w[rows] -= alpha * direction / (np.sqrt(v_max[rows]) + optimizer.epsilon)
    return [w.reshape(initial.shape), v[:, 0]]


def get_row_slot(optimizer, weight):
    prefix = weight.path.replace("/", "_")
    names = f"{prefix}_velocity", f"{prefix}_accumulator"
    (slot,) = (x for x in optimizer.variables if x.name in names)
    return slot


def assert_matches_reference(optimizer, weights, initial, batches, tolerance=2e-5, **arguments):
    for i, weight in enumerate(weights):
        expected = compute_reference(optimizer, initial[i], [x[i] for x in batches], **arguments)
        actual = [optimizer.master_weight(weight), get_row_slot(optimizer, weight).numpy()]
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("gradient_kind", ["dense", "sparse", "lazy"])
@pytest.mark.parametrize(
    ("config_name", "arguments"),
    [
        ("adagrad", {}),
        ("adagrad", {"weight_decay": 0.1, "clipvalue": CLIP_VALUE}),
        ("adamw", {"beta_2": 0.9}),
        ("amsgrad", {"nesterov": True, "use_ema": True}),
        ("adam", {"beta_2": 0.9, "gradient_accumulation_steps": 2, "clipvalue": CLIP_VALUE}),
    ],
)
@pytest.mark.parametrize(("dtype", "coupled_decay"), [("float32", 0), ("float64", COUPLED_DECAY)])
def test_update_matches_numpy(dtype, coupled_decay, config_name, arguments, gradient_kind):
    weights, batches = create_variables(SHAPES, dtype), create_batches(SHAPES, 4, dtype)
    initial, is_lazy = read_values(weights), gradient_kind == "lazy"
    optimizer = create_rowwise_optimizer(config_name, lazy=is_lazy, **arguments)
    optimizer.set_weight_options(coupled_decay=coupled_decay)
    with record_kernels() as kernel_names:
        apply_gradients(
            optimizer, weights, densify_batches(batches) if gradient_kind == "dense" else batches
        )
    assert kernel_names.count("Apply") == len(batches)
    tolerance = 2e-5 if dtype == "float32" else 1e-11
    assert_matches_reference(
        optimizer,
        weights,
        initial,
        batches,
        tolerance,
        is_lazy=is_lazy,
        coupled_decay=coupled_decay,
    )


@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("config_name", ["adagrad", "adamw"])
def test_traced_step_equals_eager_step(config_name, mode):
    shapes, results = [(90, 32), (40, 100)], []
    for current_mode in "eager", mode:
        weights = create_variables(shapes)
        optimizer = create_rowwise_optimizer(config_name, lazy=True, global_clipnorm=1.0)
        apply_gradients(optimizer, weights, create_batches(shapes), current_mode)
        results.append(snapshot_state(optimizer, weights))
    assert_bitwise_equal(*results)


def test_simd_targets_agree_bitwise():
    results = []
    for target in simd.get_targets():
        weights, optimizer = create_variables(SHAPES), create_rowwise_optimizer("amsgrad")
        with simd.force_target(target):
            apply_gradients(optimizer, weights, create_batches(SHAPES, 2))
        results.append(snapshot_state(optimizer, weights))
        assert_bitwise_equal(results[-1], results[0])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_state_dtype_applies_to_the_momentum_only(state_dtype, lazy):
    shapes = [(1400, 50), (270, 257)]
    weights, batches = create_variables(shapes), create_batches(shapes)
    initial = read_values(weights)
    optimizer = create_rowwise_optimizer("adam", beta_2=0.9, state_dtype=state_dtype, lazy=lazy)
    apply_gradients(optimizer, weights, batches)
    assert [x.dtype for x in optimizer.variables[2:]] == [state_dtype, "float32"] * 2
    for i, weight in enumerate(weights):
        gradients = [batch[i] for batch in batches]
        expected, velocity = compute_reference(optimizer, initial[i], gradients, is_lazy=lazy)
        assert_close([get_row_slot(optimizer, weight).numpy()], [velocity])
        error = np.linalg.norm(weight.numpy() - expected)
        assert error < 0.05 * np.linalg.norm(initial[i] - expected)


@pytest.mark.parametrize("lazy", [False, True])
def test_half_precision_table_follows_its_master(lazy):
    shapes = [(1400, 50), (9, 1500)]
    weights, batches = create_variables(shapes, "bfloat16"), create_batches(shapes)
    initial, optimizer = read_values(weights), create_rowwise_optimizer("adagrad", lazy=lazy)
    optimizer.set_weight_options(coupled_decay=COUPLED_DECAY)
    apply_gradients(optimizer, weights, batches)
    assert_matches_reference(
        optimizer, weights, initial, batches, is_lazy=lazy, coupled_decay=COUPLED_DECAY
    )


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_table_is_accepted(shape):
    weights, optimizer = create_variables([shape]), create_rowwise_optimizer("adagrad")
    apply_gradients(optimizer, weights, [[tf.zeros(shape)]])
    assert get_row_slot(optimizer, weights[0]).shape == shape[:1]
    assert optimizer.iterations.numpy() == 1


def test_skipped_step_and_missing_gradient_leave_the_row_slot_unchanged():
    weights = create_variables([(5, 3), (5, 3)])
    optimizer = create_rowwise_optimizer("adam", skip_nonfinite=True)
    apply_gradients(optimizer, weights, [[tf.ones([5, 3])] * 2])
    before = get_row_slot(optimizer, weights[0]).numpy()
    apply_gradients(optimizer, weights, [[tf.ones([5, 3]), tf.fill([5, 3], np.inf)]])
    apply_gradients(optimizer, weights[1:], [[tf.ones([5, 3])]])
    assert_bitwise_equal([get_row_slot(optimizer, weights[0]).numpy()], [before])


def test_replicas_sum_their_rows_before_squaring(mirrored_strategy):
    shape = 20, 6
    (shards,) = create_batches([shape] * 2, 1)
    with mirrored_strategy.scope():
        weights, optimizer = create_variables([shape]), create_rowwise_optimizer("adagrad")
        optimizer.build(weights)
    initial = read_values(weights)
    gradients = mirrored_strategy.experimental_distribute_values_from_function(
        lambda context: shards[context.replica_id_in_sync_group]
    )
    tf.function(lambda: mirrored_strategy.run(lambda g: optimizer.apply([g]), (gradients,)))()
    total = tf.IndexedSlices(
        tf.concat([x.values for x in shards], 0), tf.concat([x.indices for x in shards], 0)
    )
    assert_matches_reference(optimizer, weights, initial, [[total]])
    first, second = read_values(mirrored_strategy.experimental_local_results(weights[0].value))
    assert_bitwise_equal([first], [second])


# Selection and validation.


def create_model(optimizer):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    table = layers.Embedding(40, 6, name="words")
    stack = [
        keras.Input((2,), dtype="int32"),
        table,
        layers.Flatten(),
        layers.Dense(3, name="head"),
    ]
    model = keras.Sequential(stack, name="net")
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_weights)
    return model


def fit_model(model):
    x = np.random.default_rng(0).integers(30, size=(16, 2))
    model.fit(x, np.sin(x[:, [0, 1, 0]]), 8, shuffle=False, verbose=0)
    return snapshot_state(model.optimizer, model.weights)


def get_slot_shapes(model):
    return [tuple(get_row_slot(model.optimizer, weight).shape) for weight in model.weights]


@pytest.mark.parametrize("cls", [keras_opt.Adagrad, keras_opt.Adam, keras_opt.AdamW])
def test_argument_selects_embedding_tables_only(cls):
    assert get_slot_shapes(create_model(cls(rowwise=True))) == [(40,), (12, 3), (3,)]


def test_tf_keras_table_is_selected():
    tf_keras = pytest.importorskip("tf_keras")
    model = tf_keras.Sequential([tf_keras.layers.Embedding(40, 6), tf_keras.layers.Dense(3)])
    optimizer = keras_opt.Adagrad(rowwise=True)
    model.compile(keras_opt.as_tf_keras_optimizer(optimizer), "mse")
    model.train_on_batch(np.int32([[1, 2]]), np.ones([1, 2, 3]))
    assert [tuple(x.shape) for x in optimizer.variables[2:]] == [(40,), (6, 3), (3,)]


def test_weight_options_take_precedence_over_the_argument():
    optimizer = keras_opt.Adam(rowwise=True)
    optimizer.set_weight_options(var_names="words", rowwise=False)
    optimizer.set_weight_options(var_names="head", rowwise=np.True_)
    assert get_slot_shapes(create_model(optimizer)) == [(40, 6), (12,), (3,)]


def test_model_without_a_table_warns():
    with pytest.warns(UserWarning, match="`rowwise=True` has no effect"):
        keras_opt.Adam(rowwise=True).build(create_variables())


def test_invalid_uses_name_the_argument():
    with pytest.raises(ValueError, match=r"`rowwise`.*'yes'"):
        keras_opt.Adam(rowwise="yes")
    with pytest.raises(ValueError, match=r"`rowwise`.*SGD"):
        keras_opt.SGD().set_weight_options(rowwise=True)
    with pytest.raises(ValueError, match="Changing `rowwise`"):
        create_model(keras_opt.Adam()).optimizer.rowwise = True
    with pytest.raises(ValueError, match=r"`rowwise`.*overrides `update_step`"):
        create_model(create_optimizer("adam", "fallback", rowwise=True))


@pytest.mark.parametrize(
    ("shape", "dtype"), [([3, 2], "float32"), ([2], "float32"), ([3], "bfloat16")]
)
def test_kernel_rejects_an_invalid_row_slot(shape, dtype):
    table, rule = tf.Variable(tf.ones([3, 2])), step.ROWWISE_RULES["Adagrad"]
    slots = {"accumulator": tf.Variable(tf.ones(shape, dtype))}
    entries = [step.Entry("table", table, tf.ones([3, 2]), slots)]
    scalars = step.Scalars(learning_rate=1.0).pack(rule, {"epsilon": 0.1})
    with pytest.raises(tf.errors.InvalidArgumentError, match="row-wise state of 'table'"):
        step.apply_updates(entries, rule, scalars, tf.constant([[0, 0, 1]], tf.float64))
    assert table.numpy().min() == 1


# Saving and conversion.


@pytest.mark.parametrize("uses_weight_options", [False, True])
def test_loaded_model_resumes_exactly(uses_weight_options, tmp_path):
    optimizer = keras_opt.AdamW(0.01, amsgrad=True, rowwise=not uses_weight_options)
    if uses_weight_options:
        optimizer.set_weight_options(var_names="words", rowwise=True)
    model = create_model(optimizer)
    fit_model(model)
    model.save(tmp_path / "model.keras")
    assert_bitwise_equal(
        fit_model(keras.saving.load_model(tmp_path / "model.keras")), fit_model(model)
    )


def copy_through_weights_file(source, target, directory):
    source.save_weights(directory / "model.weights.h5")
    target.load_weights(directory / "model.weights.h5")


def copy_through_checkpoint(source, target, directory):
    path = tf.train.Checkpoint(model=source, optimizer=source.optimizer).write(f"{directory}/state")
    tf.train.Checkpoint(model=target, optimizer=target.optimizer).read(path).assert_consumed()


@pytest.mark.parametrize("copy_state", [copy_through_weights_file, copy_through_checkpoint])
@pytest.mark.parametrize("source_kind", ["stock", "per element", "row-wise"])
def test_state_converts_between_the_two_forms(source_kind, copy_state, tmp_path):
    is_rowwise = source_kind == "row-wise"
    is_stock = source_kind == "stock"
    source = create_model(
        keras.optimizers.Adam() if is_stock else keras_opt.Adam(rowwise=is_rowwise)
    )
    target = create_model(keras_opt.Adam(rowwise=not is_rowwise))
    fit_model(source)
    copy_state(source, target, tmp_path)
    expected = read_values(source.optimizer.variables)
    velocity = expected[3]
    assert velocity.any()
    expected[3] = np.tile(velocity[:, None], 6) if is_rowwise else velocity.mean(1)
    for actual, value in zip(read_values(target.optimizer.variables), expected, strict=True):
        np.testing.assert_allclose(actual, value, 1e-6)


def test_fuse_averages_each_row_and_unfuse_raises():
    stock = create_model(keras.optimizers.Adagrad())
    fit_model(stock)
    fused = keras_opt.fuse(stock.optimizer, rowwise=True)
    expected = stock.optimizer.variables[2].numpy().mean(1)
    np.testing.assert_allclose(get_row_slot(fused, stock.weights[0]).numpy(), expected, 1e-6)
    with pytest.raises(ValueError, match=re.escape("['rowwise']")):
        keras_opt.unfuse(fused)


def test_checkpoint_with_int8_state_is_rejected(tmp_path):
    weights = create_variables([(100, 50)])
    source, target = (
        create_optimizer("adagrad", state_dtype="int8"),
        create_rowwise_optimizer("adagrad"),
    )
    for optimizer in source, target:
        optimizer.build(weights)
    path = tf.train.Checkpoint(weights=weights, optimizer=source).write(f"{tmp_path}/state")
    with pytest.raises(ValueError, match=r"`state_dtype`.*`rowwise`"):
        tf.train.Checkpoint(weights=weights, optimizer=target).read(path)


def test_untied_output_matrix_is_not_a_table():
    layer = keras.layers.ReversibleEmbedding(10, 4, tie_weights=False)
    layer.build()
    optimizer = keras_opt.Adagrad(rowwise=True)
    optimizer.build([layer.embeddings, layer.reverse_embeddings])
    assert [x.shape for x in optimizer.variables[2:]] == [(10,), (4, 10)]
