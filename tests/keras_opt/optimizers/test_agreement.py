"""The fused optimizers produce the same results as stock Keras."""

import itertools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_close
from tests.support.training import (
    OPTIMIZER_CONFIGS,
    SHAPES,
    allow_fallback,
    apply_gradients,
    compile_for_mode,
    create_gradients,
    create_model,
    create_optimizer,
    create_variables,
    fit_model,
    read_values,
    record_kernels,
)

STEP_COUNT = 100
CHOICES = {
    "config_name": ["adam", "amsgrad", "adamw", "sgd", "momentum", "nesterov"],
    "learning_rate": ["number", "schedule", "callable"],
    "decay": [None, "all", "some"],
    "clip": [None, "clipvalue", "clipnorm", "global_clipnorm"],
    "loss_scale_factor": [None, 48.0],
    "gradient_accumulation_steps": [None, 3],
    "average": [None, "separate", "overwrites"],
    **{
        name: [False, True]
        for name in (
            "constraint",
            "overwrite_with_gradient",
            "none_gradient",
            "subset",
            "duplicate",
            "tf_variable",
            "float64",
        )
    },
}


def generate_pairwise_cases():
    """Yields seeded cases that together cover every pair of values in `CHOICES`."""
    rng = random.Random(0)
    get_pairs = lambda case: set(itertools.combinations(case.items(), 2))  # noqa: E731
    uncovered = {
        ((a, x), (b, y))
        for a, b in itertools.combinations(CHOICES, 2)
        for x, y in itertools.product(CHOICES[a], CHOICES[b])
    }
    while uncovered:
        candidates = [{k: rng.choice(v) for k, v in CHOICES.items()} for _ in range(150)]
        best = max(candidates, key=lambda case: len(get_pairs(case) & uncovered))
        uncovered -= get_pairs(best)
        yield best


CASES = list(generate_pairwise_cases())


class StockPatches:
    """Patches the two methods in which stock Keras raises an error for these cases."""

    def _overwrite_model_variables_with_average_value(self, weights):
        for weight, average in zip(weights, self._model_variables_moving_average, strict=True):
            if average is not None:
                weight.assign(average)

    def _clip_gradients(self, grads):
        clipped = super()._clip_gradients([tf.cast(g, "float64") for g in grads])
        return [tf.cast(new, old.dtype) for new, old in zip(clipped, grads, strict=True)]


def run_case(case, backend, mode):
    rng = np.random.default_rng(0)
    weights = []
    for i, shape in enumerate([*SHAPES, (4,), (2,), (3,)]):
        dtype = "float64" if case["float64"] and i % 3 == 0 else "float32"
        constraint = (
            (lambda w: tf.clip_by_value(w, -0.8, 0.8)) if case["constraint"] and i < 2 else None
        )
        if case["tf_variable"] and i != 4:
            weight = tf.Variable(
                tf.cast(rng.normal(size=shape), dtype), name=f"w{i}", constraint=constraint
            )
        else:
            weight = keras.Variable(rng.normal(size=shape), dtype=dtype, name=f"w{i}")
            weight.constraint = (
                constraint
                and type(
                    "ClipConstraint",
                    (keras.constraints.Constraint,),
                    {"__call__": staticmethod(constraint)},
                )()
            )
        weights.append(weight)
    weights[4].overwrite_with_gradient = case["overwrite_with_gradient"]

    arguments = {name: case[name] for name in ("loss_scale_factor", "gradient_accumulation_steps")}
    arguments["learning_rate"] = {
        "number": 0.01,
        "schedule": keras.optimizers.schedules.ExponentialDecay(0.02, 30, 0.5),
        "callable": lambda: 0.005,
    }[case["learning_rate"]]
    if case["decay"]:
        arguments["weight_decay"] = 0.3
    if case["clip"]:
        arguments[case["clip"]] = 0.7 if case["clip"] == "clipvalue" else 2.0
    if case["average"]:
        frequency = 7 if case["average"] == "overwrites" else None
        arguments |= {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": frequency}
    optimizer = create_optimizer(case["config_name"], backend, **arguments)
    if backend == "stock":
        optimizer.__class__ = type("PatchedOptimizer", (StockPatches, type(optimizer)), {})
    if case["decay"] == "some":
        optimizer.exclude_from_weight_decay([weights[0]], ["w3"])
    optimizer.build(weights)

    weight_indices = [0, 1, 2, 3, 4, 5] + [6] * (not case["subset"]) + [1] * case["duplicate"]
    selected_weights = [weights[i] for i in weight_indices]
    noise = [tf.cast(rng.normal(size=(STEP_COUNT, *w.shape)), w.dtype) for w in selected_weights]

    def run_step(i):
        scale = case["loss_scale_factor"] or 1.0
        grads = [
            (tf.gather(n, i) + 0.1 * tf.convert_to_tensor(w)) * scale
            for n, w in zip(noise, selected_weights, strict=True)
        ]
        grads[5] = None if case["none_gradient"] else grads[5]
        optimizer.apply_gradients(zip(grads, selected_weights, strict=True))

    if mode == "fit":

        class StepModel(keras.Model):
            def call(self, x):
                return x

            def train_step(self, data):
                run_step(data[0])
                return {}

        model = StepModel()
        model.compile()
        model.fit(np.arange(STEP_COUNT), batch_size=1, shuffle=False, verbose=0)
    else:
        compiled = compile_for_mode(mode, run_step)
        for i in range(STEP_COUNT):
            compiled(tf.constant(i))
    return read_values([*weights, *optimizer.variables])


def run_stock_case(index):
    case = CASES[index]
    # Stock Keras cannot trace gradient accumulation with `overwrite_with_gradient`.
    return run_case(
        case,
        "stock",
        "eager"
        if case["overwrite_with_gradient"] and case["gradient_accumulation_steps"]
        else "graph",
    )


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@allow_fallback
@pytest.mark.parametrize("index", range(len(CASES)))
def test_pairwise_argument_combinations_match_stock(index):
    expected = run_stock_case(index)
    # `fit` runs the step in a `tf.function`, so it also covers graph mode.
    runs = [("fused", mode) for mode in ("eager", "fit", "xla")] + [("fallback", "graph")]
    for backend, mode in runs:
        with record_kernels() as kernel_names:
            actual = run_case(CASES[index], backend, mode)
        assert ("Apply" in kernel_names) == (backend == "fused")
        assert_close(actual, expected, 5e-5)


@allow_fallback
@pytest.mark.parametrize("config_name", OPTIMIZER_CONFIGS)
def test_each_optimizer_matches_stock(config_name):
    def run_training(backend, dtype, mode="graph"):
        weights = create_variables(dtype=dtype)
        optimizer = create_optimizer(config_name, backend, weight_decay=0.05, clipnorm=8.0)
        apply_gradients(optimizer, weights, create_gradients(weights, STEP_COUNT), mode)
        return read_values([*weights, *optimizer.variables])

    # Stock Keras rounds some hyperparameters to float32, even for float64 weights.
    expected = run_training("stock", "float64")
    with record_kernels() as kernel_names:
        assert_close(run_training("fused", "float64"), expected, 2e-5)
        assert_close(run_training("fused", "float32", "xla"), expected, 3e-4)
    assert kernel_names.count("Apply") >= 2
    assert_close(run_training("fallback", "float64"), expected, 2e-5)


@pytest.mark.parametrize("config_name", OPTIMIZER_CONFIGS)
def test_config_and_variables_match_stock(config_name):
    arguments = {"name": "same", "use_ema": True, "gradient_accumulation_steps": 2}
    fused = create_optimizer(config_name, **arguments)
    stock = create_optimizer(config_name, "stock", **arguments)
    weights = create_variables()
    fused.build(weights)
    stock.build(weights)
    assert isinstance(fused, type(stock))
    assert fused.get_config() == stock.get_config()

    def describe_variable(variable):
        # Keras gives Nadam's scalar an automatic name, which a rebuilt model would not match.
        name = variable.name.replace("momentum_product", "variable").rstrip("_0123456789")
        return name, variable.shape, variable.dtype

    assert list(map(describe_variable, fused.variables)) == list(
        map(describe_variable, stock.variables)
    )


@allow_fallback
@pytest.mark.parametrize("backend", ["fused", "fallback"])
def test_nesterov_adam_matches_resource_apply_adam(backend):
    weights = create_variables(dtype="float64")
    batches = create_gradients(weights, STEP_COUNT)
    expected = []
    for i, weight in enumerate(weights):
        w, m, v = (tf.Variable(weight.numpy() * factor) for factor in (1, 0, 0))
        for t, grads in enumerate(batches, 1):
            hyperparameters = {"beta1_power": 0.9**t, "beta2_power": 0.999**t, "lr": 0.5**7}
            hyperparameters |= {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-7}
            tf.raw_ops.ResourceApplyAdam(
                var=w.handle,
                m=m.handle,
                v=v.handle,
                grad=grads[i],
                use_nesterov=True,
                **hyperparameters,
            )
        expected.append(w.numpy())
    optimizer = create_optimizer("adam", backend, learning_rate=0.5**7, nesterov=True)
    assert_close(apply_gradients(optimizer, weights, batches, "graph"), expected, 1e-10)


@allow_fallback
@pytest.mark.parametrize("backend", ["fused", "fallback"])
def test_paper_epsilon_form_matches_algorithm_1(backend):
    weights = create_variables(dtype="float64")
    batches = create_gradients(weights, STEP_COUNT)
    expected = []
    for i, w in enumerate(read_values(weights)):
        m = v = 0.0
        for t, grads in enumerate(batches, 1):
            m = 0.9 * m + 0.1 * grads[i].numpy()
            v = 0.999 * v + 0.001 * grads[i].numpy() ** 2
            w = w - 0.5**7 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 0.1)
        expected.append(w)
    optimizer = create_optimizer(
        "adam", backend, learning_rate=0.5**7, epsilon=0.1, epsilon_form="paper"
    )
    assert_close(apply_gradients(optimizer, weights, batches, "graph"), expected, 1e-10)


@pytest.mark.parametrize(
    "compile_arguments",
    [{}, {"run_eagerly": True}, {"jit_compile": True, "steps_per_execution": 3}],
    ids=str,
)
def test_fit_with_reduce_lr_on_plateau_matches_stock(compile_arguments):
    def run_training(backend):
        model = create_model()
        model.compile(
            create_optimizer("adamw", backend, use_ema=True, ema_momentum=0.5),
            "mse",
            **compile_arguments,
        )
        plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=9.0)
        learning_rates = fit_model(model, 4, callbacks=[plateau])["learning_rate"]
        return [*model.get_weights(), np.array(learning_rates)]

    with record_kernels() as kernel_names:
        actual = run_training("fused")
    assert "Apply" in kernel_names
    assert actual[-1][-1] < actual[-1][0]
    assert_close(actual, run_training("stock"))


def test_multi_optimizer_matches_stock():
    def run_training(backend):
        model = create_model()
        optimizer_map = keras.optimizers.OptimizerMap(
            create_optimizer("adam", backend), {".*head.*": create_optimizer("momentum", backend)}
        )
        model.compile(keras.optimizers.MultiOptimizer(optimizer_map, loss_scale_factor=8.0), "mse")
        fit_model(model, 3)
        return model.get_weights()

    with record_kernels() as kernel_names:
        actual = run_training("fused")
    assert kernel_names.count("Apply") >= 2
    assert_close(actual, run_training("stock"))


def test_duplicate_variable_in_build_matches_stock():
    def run_training(backend):
        (weight,) = create_variables([(4,)])
        return apply_gradients(
            create_optimizer("adam", backend),
            [weight, weight],
            create_gradients([weight, weight], 5),
        )

    assert_close(run_training("fused"), run_training("stock"))


def test_iterations_advance_when_all_variables_are_overwritten():
    (weight,) = create_variables([(2,)])
    weight.overwrite_with_gradient = True
    optimizer = keras_opt.Adam()
    optimizer.apply([[3.0, 4.0]], [weight])
    assert weight.numpy().tolist() == [3, 4]
    assert int(optimizer.iterations) == 1


@pytest.mark.parametrize("clip", [None, "clipvalue", "clipnorm", "global_clipnorm"])
def test_nan_propagation_matches_stock(clip):
    def run_training(backend):
        weights = create_variables([(3,), (2,)])
        grads = [tf.constant([1.0, np.nan, 2.0]), tf.constant([1.0, 2.0])]
        optimizer = create_optimizer("adam", backend, **({clip: 1.0} if clip else {}))
        return np.isnan(np.concatenate(apply_gradients(optimizer, weights, [grads]))).tolist()

    assert run_training("fused") == run_training("stock")
