"""`apply_adam`, `apply_gradient_descent` and their differentiable functional forms."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
import tf_ops
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.subprocesses import run_python
from tests.support.training import MODES, compile_for_mode, read_values

HYPERPARAMETERS = {
    "beta1_power": 0.81,
    "beta2_power": 0.998,
    "lr": 0.1,
    "beta1": 0.9,
    "beta2": 0.999,
    "epsilon": 1e-3,
}


def create_adam_inputs(shape=(3, 7), dtype="float64", seed=0):
    """Returns a weight, its two moments and a gradient."""
    w, m, v, g = np.random.default_rng(seed).normal(size=(4, *shape))
    return [tf.cast(x, dtype) for x in (w, m, v * v, g)]


def run_resource_apply_adam(w, m, v, g, nesterov=False):
    w, m, v = variables = [tf.Variable(x) for x in (w, m, v)]
    tf.raw_ops.ResourceApplyAdam(
        var=w.handle, m=m.handle, v=v.handle, grad=g, use_nesterov=nesterov, **HYPERPARAMETERS
    )
    return read_values(variables)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float64", 1e-14), ("float32", 1e-6), ("float16", 2e-3), ("bfloat16", 1e-2)],
)
def test_adam_matches_resource_apply_adam(mode, nesterov, dtype, tolerance):
    *state, g = create_adam_inputs(dtype=dtype)
    compute_dtype = dtype if dtype == "float64" else "float32"
    expected = run_resource_apply_adam(*(tf.cast(x, compute_dtype) for x in (*state, g)), nesterov)
    variables = [tf.Variable(x) for x in state]

    def run_step(g):
        arguments = {"grad": g * 4, "use_nesterov": nesterov, "grad_scale": 0.25, **HYPERPARAMETERS}
        tf_ops.apply_adam(*variables, **arguments)
        return tf_ops.adam_update(*state, **arguments)

    results = compile_for_mode(mode, run_step)(g)
    assert_close(read_values(variables), expected, tolerance)
    assert_close(read_values(results), expected, tolerance)
    # XLA may fuse a multiplication with an addition.
    if mode != "xla":
        assert_bitwise_equal(read_values(results), read_values(variables))


@pytest.mark.parametrize("mode", MODES)
def test_lists_accept_mixed_dtypes_indexed_slices_and_none(mode):
    input_lists = [
        create_adam_inputs((4, 2), "float32"),
        create_adam_inputs((0,)),
        create_adam_inputs(()),
        create_adam_inputs((5, 3), seed=1),
        create_adam_inputs((2,)),
    ]
    input_lists[3][3] = tf.IndexedSlices(
        input_lists[3][3][:3], tf.constant([4, 1, 4]), tf.constant([5, 3])
    )
    expected = [
        run_resource_apply_adam(*inputs[:3], tf.convert_to_tensor(inputs[3]))
        for inputs in input_lists[:-1]
    ] + [input_lists[-1][:3]]
    w, m, v = ([keras.Variable(inputs[i]) for inputs in input_lists] for i in range(3))
    descent_weights = tuple(tf.Variable(inputs[0]) for inputs in input_lists)
    grads = [inputs[3] for inputs in input_lists[:-1]] + [None]

    def run_step(grads, alpha):
        tf_ops.apply_adam(w, m, v, grad=grads, **HYPERPARAMETERS)
        tf_ops.apply_gradient_descent(descent_weights, alpha, grads, grad_scale=np.float32(2))
        return tf_ops.gradient_descent_update([inputs[0] for inputs in input_lists], 0.5, grads)

    functional = compile_for_mode(mode, run_step)(grads, tf.constant(0.25))
    for i, inputs in enumerate(input_lists):
        assert_close(read_values([w[i], m[i], v[i]]), expected[i], 1e-5)
        expected_weight = (
            inputs[0] if grads[i] is None else inputs[0] - 0.5 * tf.convert_to_tensor(grads[i])
        )
        assert_close([descent_weights[i], functional[i]], [expected_weight, expected_weight], 1e-6)


def create_adam_case(nesterov):
    def compute_update(w, m, v, g, scalars):
        *hyperparameters, scale = tf.unstack(scalars)
        return tf.stack(
            tf_ops.adam_update(w, m, v, *hyperparameters, g, nesterov, grad_scale=scale)
        )

    return compute_update, [
        *create_adam_inputs((2,)),
        tf.constant([0.5, 0.6, 0.1, 0.7, 0.8, 0.1, 1.5], tf.float64),
    ]


def create_gradient_descent_case():
    def compute_update(w, g, scalars):
        return tf_ops.gradient_descent_update(w, scalars[0], g, grad_scale=scalars[1])

    return compute_update, [*create_adam_inputs((2,))[:2], tf.constant([0.1, 1.5], tf.float64)]


def differentiate(function):
    def compute_gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = tf.reduce_sum(tf.sin(function(*inputs)))
        return tf.concat(tape.gradient(loss, inputs), 0)

    return compute_gradients


parametrize_case = pytest.mark.parametrize(
    "create_case",
    [lambda: create_adam_case(False), lambda: create_adam_case(True), create_gradient_descent_case],
    ids=["adam", "nesterov", "descent"],
)


@parametrize_case
@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_of_every_input_match_finite_differences(create_case, order):
    function, inputs = create_case()
    function = differentiate(function) if order == 2 else function
    assert_close(
        *tf.test.compute_gradient(tf.function(function, autograph=False), inputs, 1e-6), 1e-6
    )


@parametrize_case
def test_derivatives_under_xla_match_eager(create_case):
    function, inputs = create_case()
    second_derivative = differentiate(differentiate(function))
    assert_close(
        [compile_for_mode("xla", second_derivative)(*inputs)], [second_derivative(*inputs)], 1e-10
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("scale", [1.0, 1.5])
def test_python_scalars_do_not_change_other_derivatives(mode, nesterov, scale):
    function, (*tensors, _) = create_adam_case(nesterov)
    scalars = [0.5, 0.6, 0.1, 0.7, 0.8, 0.1, scale]
    all_gradients = differentiate(function)(*tensors, tf.constant(scalars, tf.float64))
    for tensor_index in range(7) if mode == "eager" else [2, 6]:

        def compute_update(w, m, v, g, scalar, tensor_index=tensor_index):
            *hyperparameters, scale = [
                *scalars[:tensor_index],
                scalar[0],
                *scalars[tensor_index + 1 :],
            ]
            return tf.stack(
                tf_ops.adam_update(w, m, v, *hyperparameters, g, nesterov, grad_scale=scale)
            )

        def compute_first_derivative(compute_update=compute_update, tensor_index=tensor_index):
            # A constant that the tape watches still has a gradient.
            return differentiate(compute_update)(
                *tensors, tf.constant([scalars[tensor_index]], tf.float64)
            )

        assert_close(
            [compile_for_mode(mode, compute_first_derivative)()],
            [np.append(all_gradients[:8], all_gradients[8 + tensor_index])],
            1e-12,
        )


@pytest.mark.parametrize("mode", MODES)
def test_half_precision_derivatives_use_unrounded_second_moment(mode):
    def compute_update(w, g):
        zero = tf.zeros_like(w)
        return tf_ops.adam_update(w, zero, zero, grad=g, **HYPERPARAMETERS | {"epsilon": 1e-5})[0]

    # The updated `v` is 1e-9, which underflows in float16.
    inputs = [tf.constant([x], tf.float16) for x in (0.5, 1e-3)]
    expected = differentiate(compute_update)(*[tf.cast(x, tf.float64) for x in inputs])
    actual = compile_for_mode(mode, differentiate(compute_update))(*inputs)
    np.testing.assert_allclose(actual, expected, rtol=5e-3)


def test_derivatives_are_finite_where_v_is_zero():
    function, inputs = create_adam_case(False)
    inputs[1:4] = [tf.zeros([2], tf.float64)] * 3
    assert np.isfinite(differentiate(differentiate(function))(*inputs)).all()


def test_updates_run_in_loops_maps_and_jacobians():
    w, m, v, g = create_adam_inputs((3, 2))

    def compute_update(w, m, v, g):
        return tf_ops.adam_update(w, m, v, grad=g, **HYPERPARAMETERS)[0]

    expected = run_resource_apply_adam(w, m, v, g)[0]
    unknown_shape_function = tf.function(
        compute_update, input_signature=[tf.TensorSpec(None, tf.float64)] * 4
    )
    mapped = np.stack(list(tf.data.Dataset.from_tensor_slices((w, m, v, g)).map(compute_update)))
    vectorized = tf.vectorized_map(lambda row: compute_update(*row), (w, m, v, g))
    assert_close([unknown_shape_function(w, m, v, g), mapped, vectorized], [expected] * 3, 1e-12)
    with tf.GradientTape() as tape:
        tape.watch(g)
        updated = tf_ops.gradient_descent_update(w, 0.5, g)
    assert_close([tape.jacobian(updated, g)], [-0.5 * np.eye(6).reshape(3, 2, 3, 2)])

    weight = tf.Variable(w)

    @tf.function(input_signature=[tf.TensorSpec(None, tf.float64)])
    def run_loop(g):
        for _ in tf.range(4):
            tf_ops.apply_gradient_descent(weight, 0.25, g)

    run_loop(g)
    assert_close([weight], [w - g], 1e-12)
    assert len(list(tf.data.Dataset.from_tensors(g).map(lambda g: run_loop(-g) or 0))) == 1
    assert_close([weight], [w], 1e-12)


def test_session_error_names_uninitialized_variable():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        initialized = tf.Variable([1.0], name="initialized")
        deferred = tf.Variable([2.0], name="deferred")
        learning_rate = tf.compat.v1.placeholder(tf.float32)
        update_op = tf_ops.apply_gradient_descent(
            [initialized, deferred], learning_rate, [[1.0], [4.0]]
        )
        session.run(initialized.initializer)
        with pytest.raises(tf.errors.FailedPreconditionError, match="'deferred' is uninitialized"):
            session.run(update_op, {learning_rate: 0.5})
        session.run(deferred.initializer)
        session.run(update_op, {learning_rate: 0.5})
        assert session.run([initialized, deferred]) == [0.5, 0]


def test_saved_model_runs_in_new_process(tmp_path):
    module = tf.Module()
    module.adam_variables = [tf.Variable([1.0]), tf.Variable([0.0]), tf.Variable([0.0])]

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def run_step(g):
        tf_ops.apply_adam(*module.adam_variables, grad=g, **HYPERPARAMETERS)
        return tf_ops.gradient_descent_update(module.adam_variables[0], 0.5, g)

    module.step = run_step
    tf.saved_model.save(module, str(tmp_path))
    program = "import sys, tensorflow as tf, tf_ops; m = tf.saved_model.load(sys.argv[1]);"
    program += "print(float(m.step([2.0])[0]))"
    assert float(run_python("-c", program, tmp_path)) == float(run_step([2.0])[0])


def test_invalid_input_error_names_argument_and_leaves_state_unchanged():
    w, m, v = (tf.Variable([1.0, 2.0], name=name) for name in "wmv")
    valid_arguments = {"var": w, "m": m, "v": v, "grad": [1.0, 1.0], **HYPERPARAMETERS}
    for overrides, message in [
        ({"var": tf.ones([2])}, "`var` must be a variable"),
        ({"m": tf.Variable([1.0])}, "`m` has shape"),
        ({"v": tf.Variable([1, 2])}, "`v` is int32"),
        ({"v": m}, "more than once"),
        ({"grad": [1.0]}, "'w:0' has shape"),
        ({"beta2": 1.0}, "`beta2`"),
        ({"lr": [0.1, 0.2]}, "`lr`"),
        ({"lr": tf.ones([2])}, "`lr`"),
        ({"var": [w], "m": [m], "v": [v, v]}, "`v` must be a list as long"),
        ({"grad": tf.IndexedSlices([1.0], [2])}, "'w:0' has the index 2"),
    ]:
        with pytest.raises((ValueError, TypeError, tf.errors.InvalidArgumentError), match=message):
            tf_ops.apply_adam(**valid_arguments | overrides)
        assert_close([w, m, v], [[1, 2]] * 3, 0)


def test_autograph_does_not_convert_library_code(monkeypatch):
    """Conversion would be slow, and would warn about syntax that AutoGraph does not support."""
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    weight, optimizer = tf.Variable([1.0]), keras_opt.LossScaleOptimizer(keras_opt.SGD(0.5))
    optimizer.set_weight_options(l2=1.0)

    @tf.function
    def run_step():
        optimizer.apply([optimizer.scale_loss(tf.zeros([1]))], [weight])
        tf_ops.apply_gradient_descent(weight, 1.0, tf_ops.clip_by_norm([-4.0], 2.0))
        return optimizer.regularization_loss()

    assert float(run_step()) == 4
