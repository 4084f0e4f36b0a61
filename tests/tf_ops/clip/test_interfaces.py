"""The clipping functions and their gradients in each of TensorFlow's execution modes."""

import numpy as np
import pytest
import tensorflow as tf

import tf_ops
from tests.support.clip_reference import DTYPES, assert_close, random_normal
from tests.support.subprocesses import run_python

X, CLIP_NORM = random_normal([3, 4]), tf.constant(1.3, tf.float64)
BATCH, CLIP_NORMS = random_normal([5, 3, 4]), tf.constant([0.3, 1.3, 2, 9, 0.7], tf.float64)


def run_all_clips(module, x, clip_norm):
    """Calls every clipping function of `module`, which is `tf_ops` or `tf`."""
    global_norm = tf.linalg.global_norm if module is tf else module.global_norm
    return tf.nest.flatten(
        [
            module.clip_by_norm(x, clip_norm),
            module.clip_by_norm(x, clip_norm, [-1]),
            module.clip_by_norm(x, clip_norm * (1 + x * x), [0]),
            module.clip_by_global_norm([x, x[0]], clip_norm),
            module.clip_by_global_norm([x], clip_norm, 2 + x[0, 0] ** 2),
            global_norm([x, clip_norm]),
            module.clip_by_value(x, -clip_norm, abs(x[0])),
        ]
    )


def compute_loss(outputs):
    return tf.add_n([tf.reduce_sum(tf.sin(y + i)) for i, y in enumerate(outputs)])


def append_gradients(function):
    """Wraps `function` so that it also returns the gradients of a loss on its outputs."""

    def run_with_gradients(module, *inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = function(module, *inputs)
            total = compute_loss(outputs)
        return [*outputs, *tape.gradient(total, inputs)]

    return run_with_gradients


run_first_order = append_gradients(run_all_clips)
run_second_order = append_gradients(run_first_order)


def compile_with_tf_ops(function, **options):
    return tf.function(lambda *inputs: function(tf_ops, *inputs), autograph=False, **options)


def assert_all_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, 100)


def stack_reference_results(function):
    rows = [function(tf, x, clip_norm) for x, clip_norm in zip(BATCH, CLIP_NORMS, strict=True)]
    return [tf.stack(column) for column in zip(*rows, strict=True)]


def get_op_types(concrete):
    graph = concrete.graph.as_graph_def()
    return {node.op for node in graph.node}


def test_eager_mode_matches_tensorflow():
    assert_all_close(run_second_order(tf_ops, X, CLIP_NORM), run_second_order(tf, X, CLIP_NORM))


@pytest.mark.parametrize(
    "shape, jit_compile",
    [([3, 4], False), ([None, None], False), (None, False), ([3, 4], True), ([None, None], True)],
    ids=str,
)
def test_tf_function_matches_tensorflow(shape, jit_compile):
    specs = [tf.TensorSpec(shape, tf.float64), tf.TensorSpec([], tf.float64)]
    function = compile_with_tf_ops(run_second_order, input_signature=specs, jit_compile=jit_compile)
    assert_all_close(function(X, CLIP_NORM), run_second_order(tf, X, CLIP_NORM))
    if jit_compile:
        assert "keras_opt" in function.experimental_get_compiler_ir(X, CLIP_NORM)("hlo")
    else:
        assert sum("KerasOpt" in op for op in get_op_types(function.get_concrete_function())) == 9


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=lambda dtype: dtype.name)
def test_xla_results_are_bitwise_equal_to_eager(dtype):
    inputs = tf.cast(X, dtype), tf.constant(1.25, dtype)
    compiled = compile_with_tf_ops(run_all_clips, jit_compile=True)(*inputs)
    for i, (actual, expected) in enumerate(
        zip(compiled, run_all_clips(tf_ops, *inputs), strict=True)
    ):
        # XLA computes `use_norm` for outputs 6 and 7, and may round it differently.
        if i not in (6, 7):
            assert actual.numpy().tobytes() == expected.numpy().tobytes()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_tape_outside_function_matches_tensorflow(jit_compile):
    function = compile_with_tf_ops(run_all_clips, jit_compile=jit_compile)
    results = append_gradients(lambda _, *inputs: function(*inputs))(None, X, CLIP_NORM)
    assert_all_close(results, run_first_order(tf, X, CLIP_NORM))


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("average", [False, True])
def test_axes_can_be_function_argument(average, jit_compile):
    def run_clip(axes):
        def run_forward(_, x, clip_norm):
            return [tf_ops.clip_by_norm(x, clip_norm, axes, average=average)]

        return append_gradients(run_forward)(None, BATCH, abs(X))

    specs = [tf.TensorSpec([None], tf.int32)]
    function = tf.function(run_clip, specs, autograph=False, jit_compile=jit_compile)
    for axes in [0], [-1, 0], []:
        assert_all_close(function(tf.constant(axes, tf.int32)), run_clip(axes))
    assert function.get_concrete_function().outputs[0].shape == BATCH.shape


def test_output_shapes_are_inferred():
    specs = tf.TensorSpec([None, 4], tf.float64), tf.TensorSpec([], tf.float64)
    outputs = compile_with_tf_ops(run_all_clips).get_concrete_function(*specs).outputs
    expected = [[None, 4]] * 4 + [[4], [], [None, 4], [], [], [None, 4]]
    assert [y.shape.as_list() for y in outputs] == expected


@pytest.mark.parametrize("jit_compile", [False, True])
def test_while_loop_matches_tensorflow(jit_compile):
    def run_loop(module, x, clip_norm):
        def run_body(x):
            return [tf.add_n([y for y in run_all_clips(module, x, clip_norm) if y.shape.rank == 2])]

        return tf.while_loop(lambda _: True, run_body, [x], maximum_iterations=3)

    function = append_gradients(run_loop)
    assert_all_close(
        compile_with_tf_ops(function, jit_compile=jit_compile)(X, CLIP_NORM),
        function(tf, X, CLIP_NORM),
    )


def test_dataset_map_matches_tensorflow():
    dataset = tf.data.Dataset.from_tensor_slices((BATCH, CLIP_NORMS))
    dataset = dataset.map(
        lambda *inputs: tuple(run_first_order(tf_ops, *inputs)), num_parallel_calls=2
    )
    assert_all_close(
        dataset.batch(5).get_single_element(), stack_reference_results(run_first_order)
    )


@pytest.mark.parametrize(
    "shape, jit_compile", [([5, 3, 4], False), ([None] * 3, False), ([5, 3, 4], True)], ids=str
)
def test_vectorized_map_matches_tensorflow(shape, jit_compile):
    def run_vectorized(module, *batch):
        return tf.vectorized_map(
            lambda example: run_first_order(module, *example), batch, jit_compile
        )

    specs = [tf.TensorSpec(shape, tf.float64), tf.TensorSpec(shape[:1], tf.float64)]
    function = compile_with_tf_ops(run_vectorized, input_signature=specs, jit_compile=jit_compile)
    assert_all_close(function(BATCH, CLIP_NORMS), stack_reference_results(run_first_order))


def test_gradient_of_vectorized_map_matches_tensorflow():
    def run_vectorized(module, *batch):
        return tf.vectorized_map(lambda example: run_all_clips(module, *example), batch)

    assert_all_close(
        compile_with_tf_ops(append_gradients(run_vectorized))(BATCH, CLIP_NORMS),
        stack_reference_results(run_first_order),
    )


def test_nested_vectorized_map_with_shared_inputs_matches_tensorflow():
    def map_over_clip_norms(x):
        return tf.vectorized_map(
            lambda clip_norm: run_first_order(tf_ops, x, clip_norm), CLIP_NORMS, False
        )

    results = tf.vectorized_map(map_over_clip_norms, BATCH, False)
    assert_all_close([y[1, 2] for y in results], run_first_order(tf, BATCH[1], CLIP_NORMS[2]))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_jacobian_matches_tensorflow(jit_compile):
    def compute_jacobians(module, *inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = tf.concat([tf.reshape(y, [-1]) for y in run_first_order(module, *inputs)], 0)
        return tape.jacobian(y, inputs)

    function = (
        compile_with_tf_ops(compute_jacobians, jit_compile=True)
        if jit_compile
        else lambda *a: compute_jacobians(tf_ops, *a)
    )
    assert_all_close(function(X, CLIP_NORM), compute_jacobians(tf, X, CLIP_NORM))


def test_session_matches_tensorflow():
    feeds = X.numpy(), CLIP_NORM.numpy()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(tf.float64) for _ in feeds]
        outputs = run_all_clips(tf_ops, *inputs)
        outputs += tf.gradients(compute_loss(outputs), inputs)
        outputs += tf.gradients(compute_loss(outputs), inputs)
        results = session.run(outputs, dict(zip(inputs, feeds, strict=True)))
    assert_all_close(results, run_second_order(tf, X, CLIP_NORM))


def test_name_argument_sets_op_names():
    with tf.Graph().as_default():
        x = tf.ones([2])
        (clipped,), norm = tf_ops.clip_by_global_norm([x], 1, name="a")
        results = [clipped, norm, tf_ops.global_norm([x], "b"), tf_ops.clip_by_norm(x, 1, name="c")]
        results.append(tf_ops.clip_by_value(x, 0, 1, "d"))
    assert [y.op.name for y in results] == ["a_0", "a_norm", "b", "c", "d"]


LOAD_SCRIPT = """
import sys, numpy as np, tensorflow as tf, tf_ops
model = tf.saved_model.load(sys.argv[1])
with tf.GradientTape() as tape:
    outputs = model.clip(model.x, model.clip_norm)
    loss = tf.add_n([tf.reduce_sum(tf.sin(y + i)) for i, y in enumerate(outputs)])
gradients = tape.gradient(loss, [model.x, model.clip_norm])
np.savez(sys.argv[1] + "/results", *outputs, *gradients, *model.compiled(model.x, model.clip_norm))
"""


def test_saved_model_runs_in_new_process(tmp_path):
    model = tf.Module()
    model.x, model.clip_norm = tf.Variable(X), tf.Variable(CLIP_NORM)
    specs = [tf.TensorSpec([None, 4], tf.float64), tf.TensorSpec([], tf.float64)]
    model.clip = compile_with_tf_ops(run_all_clips, input_signature=specs)
    model.compiled = compile_with_tf_ops(run_all_clips, input_signature=specs, jit_compile=True)
    tf.saved_model.save(model, tmp_path)
    run_python("-c", LOAD_SCRIPT, tmp_path)
    expected = [*run_first_order(tf, X, CLIP_NORM), *run_all_clips(tf, X, CLIP_NORM)]
    assert_all_close(np.load(tmp_path / "results.npz").values(), expected)
