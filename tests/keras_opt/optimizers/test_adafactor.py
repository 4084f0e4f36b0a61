"""Adafactor's factored kernels, against float64 NumPy and stock Keras."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests import cuda_emulator
from tests.keras_opt.step.test_distribute import read_replica_values
from tests.support import replicas
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.training import (
    MODES,
    allow_fallback,
    apply_gradients,
    create_fallback_subclass,
    create_gradients,
    create_variables,
    read_values,
    record_kernels,
)
from tests.tf_ops.runtime.test_cuda_compiler import compile_images
from tf_ops import step
from tf_ops._build.loader import raw_ops
from tf_ops._runtime import simd

# These have one column, rows around the sizes of a vector and a strip, batches of small matrices,
# and matrices that several tasks share.
SHAPES = [(), (7,), (1, 1), (3, 3, 40, 1), (5000, 1), (1, 50), (33, 2), (2, 70, 15), (9, 16)]
SHAPES += [(300, 4, 17), (2, 131, 600), (3, 1025), (2, 9000), (4200, 3)]
SMALL_SHAPES = [(), (7,), (3, 40, 1), (70, 18), (4, 3, 300)]
BACKENDS = ["cpu", "cuda", pytest.param("fallback", marks=allow_fallback)]


def compute_rms(x):
    return np.sqrt(np.mean(x * x))


def compute_reference(w, gradients, rate, *, scale=1, decay=0, l2=0, clipvalue=np.inf):
    """Returns the weight after a step of the paper's algorithm 4 or 5 for each gradient."""
    w, rows, columns, velocity = np.float64(w), 0, 0, 0
    for t, g in enumerate(gradients, 1):
        g = np.clip(np.float64(g), -clipvalue, clipvalue) + 2 * l2 * w
        w = w * (1 - decay * rate * scale)
        beta, squares = 1 - t**-0.8, g * g + 1e-30
        if w.ndim >= 2:
            rows = beta * rows + (1 - beta) * squares.sum(-1, keepdims=True)
            columns = beta * columns + (1 - beta) * squares.sum(-2, keepdims=True)
            velocity = rows * columns / rows.sum(-2, keepdims=True)
        else:
            velocity = beta * velocity + (1 - beta) * squares
        u = g / np.sqrt(velocity)
        w = w - scale * min(rate, t**-0.5) * max(1e-3, compute_rms(w)) * u / max(1, compute_rms(u))
    return w


def create_adafactor(backend, *args, **arguments):
    cls = keras_opt.Adafactor
    return (create_fallback_subclass(cls) if backend == "fallback" else cls)(*args, **arguments)


@contextlib.contextmanager
def run_on_backend(backend):
    device = cuda_emulator.run_on_emulator() if backend == "cuda" else contextlib.nullcontext()
    with device, record_kernels() as kernels:
        yield
    assert ("Apply" in kernels) == (backend != "fallback")


def create_growing_gradients(weights, step_count):
    """Returns gradients whose direction exceeds `clip_threshold` in some steps only."""
    batches = create_gradients(weights, step_count)
    return [[g * (1, 3, 0.2)[i % 3] for g in batch] for i, batch in enumerate(batches)]


def assert_matches_reference(actual, initial, batches, rate, tolerance=3e-6, **arguments):
    for i, (value, w) in enumerate(zip(actual, initial, strict=True)):
        expected = compute_reference(w, [batch[i] for batch in batches], rate, **arguments)
        np.testing.assert_allclose(value, expected, tolerance, tolerance, err_msg=str(w.shape))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-6), ("float64", 1e-12)])
def test_every_shape_matches_reference(backend, dtype, tolerance):
    weights = create_variables(SHAPES, dtype)
    initial, batches = read_values(weights), create_growing_gradients(weights, 3)
    # From the second step on, the rate is limited to 1 / sqrt(t).
    optimizer = create_adafactor(backend, 0.75)
    with run_on_backend(backend):
        actual = apply_gradients(optimizer, weights, batches)
    assert_matches_reference(actual, initial, batches, 0.75, tolerance)
    expected_norm = np.sqrt(sum(np.square(np.float64(g)).sum() for g in batches[-1]))
    np.testing.assert_allclose(optimizer.grad_norm, expected_norm, 1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_options_match_reference(backend):
    weights = create_variables(SMALL_SHAPES)
    initial, batches = read_values(weights), create_growing_gradients(weights, 3)
    optimizer = create_adafactor(backend, 0.75, weight_decay=0.25, clipvalue=1.5)
    optimizer.set_weight_options(l2=0.125, learning_rate_scale=0.5)
    with run_on_backend(backend):
        actual = apply_gradients(optimizer, weights, batches)
    options = {"scale": 0.5, "decay": 0.25, "l2": 0.125, "clipvalue": 1.5}
    assert_matches_reference(actual, initial, batches, 0.75, **options)


@pytest.mark.parametrize("mode", MODES)
def test_other_hyperparameters_match_stock(mode):
    def train(module, mode):
        weights = create_variables(SMALL_SHAPES)
        schedule = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
        optimizer = module.Adafactor(schedule, -0.5, 0.01, 1.5, 0.7, global_clipnorm=80.0)
        return apply_gradients(optimizer, weights, create_growing_gradients(weights, 3), mode)

    with run_on_backend("cpu"):
        actual = train(keras_opt, mode)
    for value, expected in zip(actual, train(keras.optimizers, "eager"), strict=True):
        np.testing.assert_allclose(value, expected, 1e-5, 1e-5)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize(("decay", "call_count"), [(None, 1), (0.25, 1), (0.25, 2)])
def test_sparse_gradient_matches_reference(backend, decay, call_count):
    weights = create_variables([(300,), (300, 1), (300, 260), (300, 3, 5)])
    initial, rng = read_values(weights), np.random.default_rng(0)
    calls = [
        [
            tf.IndexedSlices(tf.cast(rng.normal(size=(40, *w.shape[1:])), "float32"), rows, w.shape)
            for w in weights
        ]
        for rows in tf.constant(rng.integers(300, size=(2 * call_count, 40)))
    ]
    accumulation_steps = call_count if call_count > 1 else None
    optimizer = keras_opt.Adafactor(
        0.25, weight_decay=decay, gradient_accumulation_steps=accumulation_steps
    )
    with run_on_backend(backend):
        actual = apply_gradients(optimizer, weights, calls)
    batches = [
        [np.mean([tf.convert_to_tensor(g) for g in pair], 0) for pair in zip(*group, strict=True)]
        for group in (calls[:call_count], calls[call_count:])
    ]
    assert_matches_reference(actual, initial, batches, 0.25, decay=decay or 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_master_weights_follow_reference_and_overflow_changes_nothing(backend):
    weights = create_variables(SMALL_SHAPES, "bfloat16")
    initial, batches = read_values(weights), create_growing_gradients(weights, 3)
    optimizer = create_adafactor(backend, 0.125)
    wrapper = keras_opt.LossScaleOptimizer(optimizer, initial_scale=8.0)
    calls = [[g * 8 for g in batches[0]], [g * np.inf for g in batches[0]]]
    calls += [[g * 4 for g in batch] for batch in batches[1:]]
    with run_on_backend(backend):
        apply_gradients(wrapper, weights, calls)
    assert_matches_reference(map(optimizer.master_weight, weights), initial, batches, 0.125)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("epsilon", [1e-30, 0.0])
def test_rows_and_columns_without_gradient_stay_finite(backend, epsilon):
    """In stock Keras the product of their moments underflows, and the weight becomes NaN."""
    weights = create_variables([(6, 20), (6, 20), (6,)])
    initial, gradient = read_values(weights), np.random.default_rng(0).normal(size=(6, 20))
    gradient[2], gradient[:, 3] = 0, 0
    batches = [[tf.constant(gradient, "float32"), tf.zeros([6, 20]), tf.zeros([6])]] * 2
    optimizer = create_adafactor(backend, 0.25, epsilon_1=epsilon)
    with run_on_backend(backend):
        actual = apply_gradients(optimizer, weights, batches)
    assert_matches_reference(actual, initial, batches, 0.25)


def test_xla_workspace_is_sufficient_on_cuda():
    weights = create_variables([*SHAPES, (0, 3), (3, 0)])
    initial, batches = read_values(weights), create_gradients(weights, 1)
    with run_on_backend("cuda"):
        actual = apply_gradients(keras_opt.Adafactor(0.25), weights, batches, "xla")
    assert_matches_reference(actual[:-2], initial[:-2], batches, 0.25)


def test_lazy_is_rejected():
    with pytest.raises(ValueError, match="`lazy` must be False, because"):
        keras_opt.Adafactor(lazy=True)
    optimizer = keras_opt.Adafactor()
    optimizer.set_weight_options(var_names=["w1"], lazy=True)
    with pytest.raises(ValueError, match="`lazy` must be False for 'w1'"):
        optimizer.build(create_variables([(2, 2), (3, 2)]))


def test_simd_targets_and_thread_counts_are_bitwise_equal():
    """A call with one small weight runs on one thread, and one with all weights on several."""

    def train(shapes):
        weights = [create_variables([shape])[0] for shape in shapes]
        batches = [[create_gradients([w], 1, seed)[0][0] for w in weights] for seed in range(2)]
        return apply_gradients(keras_opt.Adafactor(0.1, weight_decay=0.1), weights, batches)

    shapes = [*SHAPES, (330, 300)]
    expected = [train([shape])[0] for shape in shapes]
    for target in simd.get_targets():
        with simd.force_target(target):
            assert_bitwise_equal(train(shapes), expected)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_average_and_accumulation_match_stock_with_missing_gradients(backend):
    def train(module):
        weights = create_variables(SMALL_SHAPES)
        optimizer = module.Adafactor(
            0.25, use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=2
        )
        batches = create_growing_gradients(weights, 6)
        apply_gradients(optimizer, weights, batches[:4])
        apply_gradients(optimizer, weights[:-1], [batch[:-1] for batch in batches[4:]])
        averages = [x for x in optimizer.variables if x.name.endswith("average")]
        return read_values([*weights, *averages[:-1]])

    with run_on_backend(backend):
        actual = train(keras_opt)
    assert_close(actual, train(keras.optimizers), 1e-5)


@pytest.mark.parametrize(
    ("arguments", "tolerance"),
    [
        ({"master_weight_bits": 24}, 1e-3),
        ({"master_weight_bits": 16}, 0.1),
        ({"state_dtype": "bfloat16"}, 0.01),
        ({"state_dtype": "int8"}, 0.1),
    ],
    ids=str,
)
def test_smaller_storage_stays_close_to_reference(arguments, tolerance):
    weights = create_variables([(5000,), (70, 300)], "bfloat16")
    initial, batches = read_values(weights), create_gradients(weights, 3)
    optimizer = keras_opt.Adafactor(0.125, **arguments)
    apply_gradients(optimizer, weights, batches)
    for i, (weight, w) in enumerate(zip(weights, initial, strict=True)):
        expected = compute_reference(w, [batch[i] for batch in batches], 0.125)
        error = optimizer.master_weight(weight) - expected
        assert compute_rms(error) < tolerance * compute_rms(expected - np.float64(w))
    dtypes = [x.dtype for x in optimizer.variables[4:7]]
    assert dtypes == [arguments.get("state_dtype", "float32"), "float32", "float32"]


@pytest.mark.parametrize("scale", [1e-25, 1e18])
def test_gradient_norm_is_exact_outside_the_range_of_float32_squares(scale):
    optimizer = keras_opt.Adafactor()
    optimizer.apply([tf.fill([40, 40], scale)], create_variables([(40, 40)]))
    np.testing.assert_allclose(optimizer.grad_norm, 40 * scale, 1e-6)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4,), (), ()], "at least 2 axes"),
        ([(4, 3), (3,), (3,)], r"state of 'w' to be float32\[4\]"),
        ([(2, 4, 3), (2, 4), (3,)], r"state of 'w' to be float32\[2, ?3\]"),
    ],
)
def test_kernel_rejects_slots_of_other_shapes(shapes, message):
    variables, rule = [tf.Variable(tf.ones(shape)) for shape in shapes], step.FACTORED_ADAFACTOR
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        raw_ops.keras_opt_apply(
            variables=[variable.handle for variable in variables],
            scalars=np.full(len(step.Scalar) + len(rule.arguments), float(step.Action.UPDATE)),
            options=np.ones((1, len(step.Option))),
            clip_factors=np.ones(1),
            gradients=[tf.ones(shapes[0])],
            rows=[],
            rule=rule.name,
            slots=3,
            flags=[int(step.Flag.HAS_GRADIENT)],
            positions=[0],
            decays=[1],
            names="w",
            measure=False,
        )
    assert all((value == 1).all() for value in read_values(variables))


def test_kernels_compile_with_nvrtc(tmp_path):
    def run_step():
        weights = create_variables([(3, 4), (5, 2)], ["float32", "bfloat16"])
        slices = tf.IndexedSlices(tf.ones([1, 2], "bfloat16"), tf.constant([3]))
        keras_opt.Adafactor().apply([tf.ones([3, 4]), slices], weights)

    assert sum(b"SumColumns" in image for image in compile_images(run_step, 80, tmp_path)) == 2


@pytest.mark.parametrize("backend", ["fused", pytest.param("fallback", marks=allow_fallback)])
def test_two_replicas_equal_one_replica(mirrored_strategy, backend, monkeypatch):
    arguments = {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2, "use_ema": True}
    monkeypatch.setitem(replicas.CONFIGS, "adafactor", ("adafactor", arguments))
    variables = replicas.train_on_two_replicas(mirrored_strategy, "adafactor", backend)
    expected = replicas.train_on_one_replica("adafactor", backend)
    for values in read_replica_values(mirrored_strategy, variables):
        assert_close(values, expected, 0 if backend == "fused" else 1e-3)
