"""The XLA custom call: operand layouts, attributes and aliasing."""

import keras
import pytest
import tensorflow as tf

import tf_ops
from tests.support.assertions import assert_close
from tests.support.training import (
    apply_gradients,
    compile_for_mode,
    create_optimizer,
)


def test_transposed_gradient_is_passed_row_major():
    weight, x = tf.Variable(tf.zeros([3, 5])), tf.reshape(tf.range(15.0), [5, 3])
    tf.function(
        lambda x: tf_ops.apply_gradient_descent(weight, 1.0, tf.transpose(x)), jit_compile=True
    )(x)
    assert_close([weight], [-tf.transpose(x)], 0)


def test_variable_name_is_escaped_in_custom_call():
    # Of these characters, TensorFlow 2.23 allows only the backslash in a name.
    name = 'a"} \\ é\n' if tf.version.VERSION.startswith("2.22.") else "a\\z"
    weight = keras.Variable([1.0], name=name)
    assert_close(
        apply_gradients(create_optimizer("sgd"), [weight], [[tf.ones([1])]], "xla"), [[0.99]]
    )


def test_duplicate_variable_is_rejected():
    weight, m = tf.Variable([1.0], name="weight"), tf.Variable([0.0], name="m")
    with pytest.raises(ValueError, match=r"'weight.*more than once"):
        compile_for_mode(
            "xla", lambda: tf_ops.apply_gradient_descent([weight] * 2, 1.0, [[1.0]] * 2)
        )()
    with pytest.raises(ValueError, match=r"'m.*more than once"):
        compile_for_mode("xla", lambda: tf_ops.apply_adam(weight, m, m, *[0.5] * 6, [1.0]))()
    assert_close([weight, m], [[1], [0]], 0)
