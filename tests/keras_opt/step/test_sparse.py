"""Sparse gradients and lazy updates."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_opt
import tf_ops
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.training import (
    MODES,
    OPTIMIZER_CONFIGS,
    allow_fallback,
    apply_gradients,
    compile_for_mode,
    create_optimizer,
    create_variables,
    read_values,
    record_kernels,
    snapshot_state,
)
from tf_ops.step import Flag

seeded_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
FEATURES = [
    {},
    {"clipvalue": 0.5, "weight_decay": 0.1},
    {"clipnorm": 1.0, "use_ema": True, "ema_overwrite_frequency": 2},
    {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2, "loss_scale_factor": 4.0},
    {"skip_nonfinite": True, "gradient_accumulation_steps": 2, "use_ema": True},
]


@st.composite
def draw_table(draw):
    """Draws a table shape and four sparse gradients with duplicate, unsorted or no indices."""
    shape = draw(
        st.sampled_from([(1,), (700,), (9, 1), (40, 7), (300, 32), (5, 3, 100), (150, 515), (6, 0)])
    )
    index_lists = draw(
        st.lists(st.lists(st.integers(0, shape[0] - 1), max_size=12), min_size=4, max_size=4)
    )
    dtype, rng = draw(st.sampled_from(["int32", "int64"])), np.random.default_rng(0)
    return shape, [
        (np.array(x, dtype), rng.integers(-99, 99, (len(x), *shape[1:])) / 64) for x in index_lists
    ]


def create_indexed_slices(indices, rows, dtype="float32"):
    return tf.IndexedSlices(tf.cast(rows, dtype), tf.constant(indices))


def create_dense_gradient(shape, indices, rows):
    dense = np.zeros(shape)
    np.add.at(dense, indices, rows)
    return dense


@seeded_settings
@given(
    draw_table(),
    st.sampled_from(list(OPTIMIZER_CONFIGS)),
    st.sampled_from(FEATURES),
    st.sampled_from(["float32", "float64", "bfloat16"]),
    st.sampled_from([None, "int8", "bfloat16"]),
    st.booleans(),
)
def test_default_sparse_update_equals_dense_result(
    table, config_name, features, dtype, state_dtype, l2
):
    shape, batches = table
    state_dtype = (
        None
        if "ftrl" in config_name or OPTIMIZER_CONFIGS[config_name][1].get("centered")
        else state_dtype
    )

    def run_training(convert):
        weights = create_variables([shape, (3,)], dtype)
        optimizer = create_optimizer(config_name, state_dtype=state_dtype, **features)
        if l2:
            optimizer.set_weight_options(weights[0], l2=0.01, learning_rate_scale=0.5)
        apply_gradients(optimizer, weights, [[convert(*batch), tf.ones([3])] for batch in batches])
        return [*snapshot_state(optimizer, weights), optimizer.grad_norm]

    with record_kernels() as kernel_names:
        actual = run_training(lambda indices, rows: create_indexed_slices(indices, rows, dtype))
    assert "SumRowsN" in kernel_names
    assert_close(actual, run_training(lambda *batch: create_dense_gradient(shape, *batch)), 1e-12)


@seeded_settings
@given(draw_table(), st.booleans(), st.sampled_from([1, 2]))
def test_lazy_adamw_matches_numpy(table, use_ema, accumulation_steps):
    shape, batches = table
    (weight,) = create_variables([shape], "float64")
    w = weight.numpy()
    m, v, accumulated, average = np.zeros((4, *shape))
    optimizer = create_optimizer(
        "adamw",
        learning_rate=0.25,
        lazy=True,
        global_clipnorm=1.0,
        use_ema=use_ema,
        ema_momentum=0.5,
        gradient_accumulation_steps=(accumulation_steps > 1 and accumulation_steps) or None,
    )
    for call_index, (indices, rows) in enumerate(batches):
        optimizer.apply([create_indexed_slices(indices, rows, "float64")], [weight])
        accumulated += create_dense_gradient(shape, indices, rows)
        t = call_index // accumulation_steps + 1
        if (call_index + 1) % accumulation_steps == 0:
            touched = (
                np.union1d(indices, np.flatnonzero(accumulated.reshape(shape[0], -1).any(1)))
                if accumulated.size
                else indices
            )
            g = (
                accumulated[touched]
                / accumulation_steps
                / max(1, np.linalg.norm(accumulated / accumulation_steps))
            )
            m[touched] += (g - m[touched]) * 0.1
            v[touched] += (g * g - v[touched]) * 0.001
            alpha = 0.25 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
            w[touched] = w[touched] * 0.975 - alpha * m[touched] / (np.sqrt(v[touched]) + 1e-7)
            accumulated[:] = 0
        average = w.copy() if t == 1 else (average + w) / 2
    state = optimizer.fused_state.store.find_weight(weight)
    slots = state.slots
    assert_close(read_values([weight, slots["momentum"], slots["velocity"]]), [w, m, v], 1e-10)
    if use_ema:
        assert_close([state.average.numpy()], [average], 1e-10)


@pytest.mark.parametrize("config_name", OPTIMIZER_CONFIGS)
@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_lazy_update_matches_dense_update_of_subtable(config_name, mode):
    (table,) = create_variables([(50, 20)], "bfloat16")
    before, rows = table.numpy(), [3, 17, 49]
    subtable = keras.Variable(before[rows])
    grads = np.random.default_rng(0).normal(size=(3, 3, 20)).astype("f")
    optimizer = create_optimizer(config_name, weight_decay=0.1)
    optimizer.set_weight_options(table, lazy=True)
    apply_gradients(optimizer, [table], [[create_indexed_slices(rows, g)] for g in grads], mode)
    reference = create_optimizer(config_name, weight_decay=0.1)
    apply_gradients(reference, [subtable], [[g] for g in grads])
    assert_close(
        [optimizer.master_weight(table).numpy()[rows]], [reference.master_weight(subtable)], 1e-6
    )
    assert_bitwise_equal([np.delete(table.numpy(), rows, 0)], [np.delete(before, rows, 0)])


@allow_fallback
@pytest.mark.parametrize(
    ("backend", "mode"), [*(("fused", m) for m in MODES), ("fallback", "graph")]
)
@pytest.mark.parametrize(
    ("config_name", "clip", "expected"),
    [
        ("adam", {}, -0.01),
        *(("sgd", {name: 1.0}, -0.01) for name in ("clipnorm", "global_clipnorm", "clipvalue")),
    ],
)
def test_duplicate_indices_are_summed_before_clip_and_update(
    backend, mode, config_name, clip, expected
):
    table = tf.Variable(tf.zeros([2, 1]))
    apply_gradients(
        create_optimizer(config_name, backend, **clip),
        [table],
        [[create_indexed_slices([1] * 4, np.ones((4, 1)))]],
        mode,
    )
    assert_close([table], [[[0], [expected]]], 1e-6)


@allow_fallback
@pytest.mark.parametrize(
    ("backend", "mode"), [*(("fused", m) for m in MODES), ("fallback", "graph")]
)
@pytest.mark.parametrize("index", [-1, 7])
def test_invalid_index_error_names_variable_and_leaves_state_unchanged(backend, mode, index):
    weights = create_variables([(3,), (7, 2)])
    optimizer = keras_opt.LossScaleOptimizer(create_optimizer("adam", backend))
    run_step = compile_for_mode(
        mode,
        lambda i: optimizer.apply([tf.ones([3]), tf.IndexedSlices(tf.ones([2, 2]), i)], weights),
    )
    run_step(tf.constant([0, 6]))
    before = snapshot_state(optimizer, weights)
    with pytest.raises(tf.errors.OpError, match=rf"(?s)w1.*{index}"):
        run_step(tf.constant([0, index]))
    assert_bitwise_equal(snapshot_state(optimizer, weights), before)


@pytest.mark.parametrize(("mode", "weight_count"), [("graph", 260), ("xla", 300)])
@pytest.mark.parametrize("use_optimizer", [True, False])
def test_invalid_index_in_last_bucket_cancels_all_buckets(use_optimizer, mode, weight_count):
    weights, optimizer = create_variables([(3,)] * weight_count), create_optimizer("sgd")

    def run_step(indices):
        # Sorting this many indices outlasts the first Apply call, unless that call waits.
        grads = [
            *[tf.ones([3])] * (weight_count - 1),
            tf.IndexedSlices(tf.ones([10**5]), tf.sort(indices)),
        ]
        if use_optimizer:
            optimizer.apply(grads, weights)
        else:
            tf_ops.apply_gradient_descent(weights, 1.0, grads)

    run_step, initial = compile_for_mode(mode, run_step), read_values(weights)
    with record_kernels() as kernel_names:
        run_step(tf.range(10**5) % 3)
    before = read_values(weights)
    assert kernel_names.count("Apply") >= 2
    assert all((a != b).all() for a, b in zip(initial, before, strict=True))
    with pytest.raises(tf.errors.OpError, match=f"w{weight_count - 1}"):
        run_step(tf.range(10**5) % 4)
    assert_bitwise_equal(read_values(weights), before)


def create_embedding_model(optimizer, jit_compile=False, **arguments):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Embedding(5000, 8, name="words", **arguments),
        keras.layers.Flatten(),
        keras.layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    return model


def fit_embedding_model(model):
    x = np.random.default_rng(0).integers(0, 20, (30, 3))
    model.fit(x, x[:, :1] / 20, 8, 2, 0, shuffle=False)
    return model.get_weights()


@pytest.mark.parametrize("lazy", [False, True])
def test_fit_under_xla_matches_graph_mode(lazy):
    with record_kernels() as kernel_names:
        graph_weights, xla_weights = (
            fit_embedding_model(
                create_embedding_model(create_optimizer("adamw", lazy=lazy), jit_compile)
            )
            for jit_compile in (False, True)
        )
    assert kernel_names.count("SumRowsN") >= 2
    assert_close(xla_weights, graph_weights)
    untouched = create_embedding_model("sgd").get_weights()[0][20:]
    assert np.array_equal(graph_weights[0][20:], untouched) == lazy


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("use_tf_gather", [False, True], ids=["keras", "copy-on-read"])
def test_table_is_neither_copied_nor_densified(lazy, use_tf_gather):
    layer = keras.layers.Embedding(40_000, 32)
    optimizer = create_optimizer("adam", lazy=lazy, clipnorm=1.0)
    layer.build()
    table = layer.embeddings.value

    @tf.function
    def run_step(x):
        with tf.GradientTape() as tape:
            loss = tf.gather(table, x) if use_tf_gather else layer(x)
        optimizer.apply(tape.gradient(loss, [table]), [table])

    def allocates_table_size(action):
        action()
        tf.config.experimental.reset_memory_stats("CPU:0")
        action()
        memory = tf.config.experimental.get_memory_info("CPU:0")
        return memory["peak"] - memory["current"] >= table.numpy().nbytes

    assert allocates_table_size(lambda: table + 1)
    assert not allocates_table_size(lambda: run_step(tf.constant([1, 5, 1])))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [({"embeddings_regularizer": "l2"}, "its regularizer"), ({"lora_rank": 2}, "LoRA multiplies")],
)
def test_lazy_table_with_dense_gradient_updates_densely_with_one_warning(arguments, reason):
    with pytest.warns(UserWarning, match="lazy") as caught:
        actual = fit_embedding_model(
            create_embedding_model(create_optimizer("adam", lazy=True), **arguments)
        )
    messages = [str(warning.message) for warning in caught if "lazy" in str(warning.message)]
    assert len(messages) == 1
    assert "words/" in messages[0] and reason in messages[0]
    assert_bitwise_equal(
        actual, fit_embedding_model(create_embedding_model(create_optimizer("adam"), **arguments))
    )


@pytest.mark.parametrize("config_name", ["sgd", "adagrad"])
def test_sgd_and_adagrad_skip_untouched_rows(config_name):
    table, optimizer = tf.Variable(tf.ones([9, 2])), create_optimizer(config_name)
    graph = (
        tf.function(lambda: optimizer.apply([create_indexed_slices([1], np.ones((1, 2)))], [table]))
        .get_concrete_function()
        .graph
    )
    (op,) = (op for op in graph.get_operations() if op.type == "KerasOptApply")
    assert op.get_attr("flags")[0] & Flag.LAZY


@pytest.mark.parametrize("width", [1, 10, 100, 515, 768, 1300, 70_000])
@pytest.mark.parametrize("features", FEATURES[:1] + FEATURES[2:4])
@pytest.mark.parametrize(("config_name", "lazy"), [("sgd", False), ("adam", False), ("adam", True)])
def test_sparse_gradient_of_all_rows_matches_dense_across_tasks(config_name, lazy, features, width):
    shape = (300_000 // width, width)
    rows = np.random.default_rng(0).normal(size=shape).astype("float32")
    sparse, dense = (
        apply_gradients(
            create_optimizer(config_name, lazy=lazy, **features),
            create_variables([shape]),
            [[gradient]] * 2,
        )
        for gradient in (create_indexed_slices(np.arange(len(rows))[::-1], rows[::-1]), rows)
    )
    assert_close(sparse, dense, 1e-6)


@pytest.mark.parametrize("width", [1, 10, 63, 64])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("config_name", ["amsgrad", "lamb"])
def test_lazy_update_of_short_rows_matches_subtable(config_name, dtype, width):
    rng = np.random.default_rng(0)
    row_indices = np.sort(rng.choice(3000, 700, replace=False))
    [table] = create_variables([(3000, width)], dtype)
    expected = table.numpy()
    subtable = keras.Variable(expected[row_indices], dtype=dtype)
    rows = rng.integers(-8, 9, (700, width)).astype("float32")
    duplicated_slices = create_indexed_slices(np.tile(row_indices, 2), np.tile(rows / 2, (2, 1)))
    lazy_optimizer = create_optimizer(config_name, lazy=True)
    dense_optimizer = create_optimizer(config_name)
    [actual] = apply_gradients(lazy_optimizer, [table], [[duplicated_slices]] * 3)
    [expected[row_indices]] = apply_gradients(dense_optimizer, [subtable], [[rows]] * 3)
    assert_close([actual, lazy_optimizer.grad_norm], [expected, dense_optimizer.grad_norm], 1e-12)
