"""Trains in a process that has called `disable_v2_behavior`, and asserts on the results."""

import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_close
from tests.support.sessions import create_loss, run_graph
from tests.support.training import record_kernels

v1 = tf.compat.v1

# Each factory takes the learning rate.
OPTIMIZER_FACTORIES = [
    lambda rate: keras_opt.Adam(rate, lazy=True, state_dtype="int8", global_clipnorm=0.1),
    lambda rate: keras_opt.LossScaleOptimizer(keras_opt.Nadam(rate, gradient_accumulation_steps=2)),
    lambda rate: keras_opt.Adagrad(rate, use_ema=True, weight_decay=0.1),
    keras_opt.Adafactor,
    keras_opt.Muon,
    keras_opt.ScheduleFreeAdamW,
]


def run_training(create_optimizer):
    with tf.Graph().as_default(), record_kernels() as kernel_names:
        # Under `disable_v2_behavior`, these two are reference variables.
        global_step, rate = v1.Variable(0, trainable=False), v1.Variable(0.1, trainable=False)
        with v1.variable_scope("model", use_resource=True):
            loss = create_loss(2)
        train_op = keras_opt.as_v1_optimizer(create_optimizer(rate)).minimize(loss, global_step)
        assert "Apply" in kernel_names
        return run_graph(train_op, 4, [*v1.trainable_variables(), global_step])


def main():
    expected = list(map(run_training, OPTIMIZER_FACTORIES))
    v1.disable_v2_behavior()
    for create_optimizer, values in zip(OPTIMIZER_FACTORIES, expected, strict=True):
        assert_close(run_training(create_optimizer), values)


if __name__ == "__main__":
    main()
