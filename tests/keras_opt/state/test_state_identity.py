"""Saved state reaches the weight that it belongs to, in every kind of file."""

import copy
import gc
import pickle
import tracemalloc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.training import (
    apply_gradients,
    compile_for_mode,
    create_gradients,
    create_optimizer,
    create_variables,
    read_values,
)

# State that is skipped or starts afresh must be expected by the test.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
parametrize_wrapped = pytest.mark.parametrize("is_wrapped", [False, True], ids=["bare", "wrapped"])
parametrize_file_kind = pytest.mark.parametrize("kind", ["weights", "checkpoint"])


def wrap_optimizer(optimizer, is_wrapped):
    return keras_opt.LossScaleOptimizer(optimizer, 1.0) if is_wrapped else optimizer


def create_chain(optimizer, frozen_index=None, names="abc", dtype="float32", seed=0):
    """Returns a compiled model with three layers of equal shapes."""
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(4, name=name, dtype=dtype) for name in names]
    model = keras.Sequential([keras.Input((4,)), *layers], name="model")
    if frozen_index is not None:
        layers[frozen_index].trainable = False
    model.compile(optimizer, "mse", auto_scale_loss=False)
    return model


def train_model(model, seed=1):
    weights = model.trainable_variables
    apply_gradients(model.optimizer, weights, create_gradients(weights, 2, seed))
    return model


def build_optimizer(model):
    model.optimizer.build(model.trainable_variables)
    return model


def transfer_state(source, target, kind, directory):
    if kind == "checkpoint":
        path = tf.train.Checkpoint(model=source, optimizer=source.optimizer).write(directory / "c")
        return tf.train.Checkpoint(model=target, optimizer=target.optimizer).read(path)
    source.save_weights(directory / "model.weights.h5")
    return target.load_weights(directory / "model.weights.h5")


def read_layer_state(model, index):
    """Returns every per-weight variable of one layer."""
    prefixes = [weight.path.replace("/", "_") + "_" for weight in model.layers[index].weights]
    state = [x for x in model.optimizer.variables if x.name.startswith(tuple(prefixes))]
    assert state
    return read_values(state)


@parametrize_wrapped
@pytest.mark.parametrize("kind", ["weights", "checkpoint", "deferred_checkpoint"])
@pytest.mark.parametrize("names", ["abc", [None] * 3], ids=["named", "renumbered"])
def test_state_follows_its_layer_after_freezing_changes(kind, names, is_wrapped, tmp_path):
    def create_model(frozen_index, seed):
        optimizer = keras_opt.Adagrad(0.1, 0.25, use_ema=True, gradient_accumulation_steps=2)
        return create_chain(
            wrap_optimizer(optimizer, is_wrapped), frozen_index, names, "bfloat16", seed
        )

    source, target = train_model(create_model(0, seed=0)), create_model(2, seed=1)
    initial_state = read_layer_state(build_optimizer(create_model(2, seed=1)), 0)
    with pytest.warns(UserWarning, match=f"{target.layers[0].name}/kernel.*afresh"):
        if kind == "deferred_checkpoint":
            transfer_state(source, target, "checkpoint", tmp_path).expect_partial()
            build_optimizer(target)
        else:
            transfer_state(source, train_model(target, seed=2), kind, tmp_path)
    assert_bitwise_equal(target.get_weights(), source.get_weights())
    assert_bitwise_equal(read_layer_state(target, 1), read_layer_state(source, 1))
    assert_bitwise_equal(read_layer_state(target, 0), initial_state)
    assert int(target.optimizer.iterations) == 1
    inner = target.optimizer.inner_optimizer if is_wrapped else target.optimizer
    assert inner.fused_state.statistics.has_average.numpy() == 0


@parametrize_file_kind
def test_state_of_a_subclass_follows_its_layer(kind, tmp_path):
    class CountingSGD(keras_opt.SGD):
        def build(self, var_list):
            super().build(var_list)
            self.counts = self.add_optimizer_variables(var_list, "count")

    source = build_optimizer(create_chain(CountingSGD()))
    target = build_optimizer(create_chain(CountingSGD(), frozen_index=0))
    for index, count in enumerate(source.optimizer.counts):
        count.assign(count + index)
    transfer_state(source, target, kind, tmp_path)
    assert [count.numpy().max() for count in target.optimizer.counts] == [2, 3, 4, 5]


@pytest.mark.parametrize("names", ["abc", [None] * 3], ids=["named", "automatic"])
def test_options_and_exclusions_follow_their_layer(names, tmp_path):
    model = create_chain(keras_opt.SGD(1.0, weight_decay=0.5), 0, names)
    model.optimizer.set_weight_options([model.layers[1].kernel], learning_rate_scale=0.5)
    model.optimizer.exclude_from_weight_decay([model.layers[1].bias, model.layers[2].kernel])
    build_optimizer(model)
    model.layers[0].trainable, model.layers[2].trainable = True, False
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    weights = loaded.trainable_variables
    for weight in weights:
        weight.assign(tf.ones(weight.shape))
    values = apply_gradients(loaded.optimizer, weights, [[tf.zeros(w.shape) for w in weights]])
    assert [value.max() for value in values] == [0.5, 0.5, 0.75, 1.0]


def test_exchanging_the_only_trainable_layer_is_not_taken_for_renumbering(tmp_path):
    model = create_chain(keras_opt.Adam(), 0, [None] * 2)
    model.optimizer.set_weight_options([model.layers[1].kernel], learning_rate_scale=0.0)
    train_model(model)
    model.layers[0].trainable, model.layers[1].trainable = True, False
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="afresh|frozen") as records:
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(records) == 2
    assert not any(value.any() for value in read_layer_state(loaded, 0))
    assert (train_model(loaded).get_weights()[0] != model.get_weights()[0]).all()


@keras.saving.register_keras_serializable("tests")
class RebuiltModel(keras.Model):
    """Its layers get new automatic names whenever it is loaded.

    The name `stages` sorts after `optimizer`, and the matching relies on Keras loading it first.
    """

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stages = [keras.layers.Dense(4) for _ in range(3)]

    def call(self, inputs):
        for layer in self.stages:
            inputs = layer(inputs)
        return inputs


def test_state_and_options_follow_renumbered_layers_whose_names_overlap(tmp_path):
    keras.backend.clear_session(free_memory=False)
    keras.layers.Dense(1)
    model = RebuiltModel()
    model(tf.ones([1, 4]))
    model.compile(keras_opt.Adam(0.1), "mse")
    model.optimizer.set_weight_options(var_names="dense_2/", learning_rate_scale=0.0)
    train_model(model).save(tmp_path / "model.keras")
    keras.backend.clear_session(free_memory=False)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [layer.name for layer in loaded.stages] == ["dense", "dense_1", "dense_2"]
    assert_bitwise_equal(train_model(loaded).get_weights(), train_model(model).get_weights())


@parametrize_file_kind
def test_saved_exclusions_follow_their_layer(kind, tmp_path):
    source = create_chain(keras_opt.SGD(weight_decay=0.5), frozen_index=0)
    source.optimizer.exclude_from_weight_decay([source.layers[1].kernel])
    target = build_optimizer(create_chain(keras_opt.SGD(weight_decay=0.5)))
    transfer_state(build_optimizer(source), target, kind, tmp_path)
    weights = target.optimizer.fused_state.store.weights
    assert [weight.path for weight in weights if weight.is_excluded_from_decay] == [
        "model/b/kernel"
    ]


@parametrize_wrapped
@parametrize_file_kind
@pytest.mark.parametrize("backend", ["fused", "stock"])
def test_state_of_another_rule_is_left_out(backend, kind, is_wrapped, tmp_path):
    source = train_model(
        create_chain(wrap_optimizer(create_optimizer("adam", backend), is_wrapped))
    )
    target = build_optimizer(create_chain(wrap_optimizer(keras_opt.Lamb(0.5), is_wrapped), seed=1))
    before = read_values(target.optimizer.variables[4 * is_wrapped :])
    with pytest.warns(UserWarning, match="is Lamb whereas the saved optimizer is Adam"):
        transfer_state(source, target, kind, tmp_path)
    assert_bitwise_equal(read_values(target.optimizer.variables[4 * is_wrapped :]), before)
    assert_bitwise_equal(target.get_weights(), source.get_weights())


@parametrize_file_kind
@parametrize_wrapped
def test_state_moves_between_bare_and_wrapped_optimizers(is_wrapped, kind, tmp_path):
    saved, loaded = keras_opt.Nadam(0.1), keras_opt.Nadam(0.5)
    source = train_model(create_chain(wrap_optimizer(saved, is_wrapped)))
    target = build_optimizer(create_chain(wrap_optimizer(loaded, not is_wrapped), seed=1))
    transfer_state(source, target, kind, tmp_path)
    assert_bitwise_equal(train_model(target).get_weights(), train_model(source).get_weights())


def test_sharded_weights_file_restores_state(tmp_path):
    source = train_model(create_chain(keras_opt.Adam(), dtype="bfloat16"))
    target = build_optimizer(create_chain(keras_opt.Adam(), dtype="bfloat16", seed=1))
    source.save_weights(tmp_path / "model.weights.json", max_shard_size=900 / 2**30)
    target.load_weights(tmp_path / "model.weights.json")
    assert_bitwise_equal(*(read_values(x.optimizer.variables) for x in (target, source)))


@parametrize_file_kind
@pytest.mark.parametrize(("backend", "expected"), [("fused", 1), ("stock", 0)])
def test_has_average_is_restored_or_cleared(backend, expected, kind, tmp_path):
    source, target = (
        train_model(create_chain(create_optimizer("sgd", x, use_ema=True)))
        for x in (backend, "fused")
    )
    has_average = target.optimizer.fused_state.statistics.has_average
    has_average.assign(1 - expected)
    transfer_state(source, target, kind, tmp_path)
    assert has_average.numpy() == expected


# Masters.


def read_masters(model):
    return [model.optimizer.master_weight(weight).numpy() for weight in model.trainable_variables]


def create_half_precision_model(is_wrapped, config_name="sgd", seed=0):
    optimizer = create_optimizer(config_name, name="inner")
    if is_wrapped:
        optimizer = keras_opt.LossScaleOptimizer(optimizer, 1.0, name="wrapper")
    return create_chain(optimizer, dtype="bfloat16", seed=seed)


@parametrize_wrapped
def test_state_tree_contains_masters(is_wrapped):
    source = train_model(create_half_precision_model(is_wrapped))
    target = build_optimizer(create_half_precision_model(is_wrapped, seed=1))
    target.set_state_tree(source.get_state_tree("numpy_array"))
    assert_bitwise_equal(read_masters(target), read_masters(source))


@parametrize_wrapped
def test_state_tree_restores_a_model_rebuilt_from_its_config(is_wrapped):
    """`keras.saving.load_model` does this with the directory of an `OrbaxCheckpoint`."""
    source = train_model(create_half_precision_model(is_wrapped, "adam"))
    target = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(source))
    target.set_state_tree(source.get_state_tree("numpy_array"))
    assert_bitwise_equal(read_masters(train_model(target)), read_masters(train_model(source)))


@pytest.mark.parametrize("modules", [(keras.optimizers, keras_opt), (keras_opt, keras_opt)])
def test_multi_optimizer_of_half_precision_weights_loads_whole(modules, tmp_path):
    def create_multi_optimizer(module):
        optimizers = keras.optimizers.OptimizerMap(module.SGD(), {".*bias": module.SGD(0.1, 0.5)})
        return keras.optimizers.MultiOptimizer(optimizers)

    source, target = (create_chain(create_multi_optimizer(x), dtype="bfloat16") for x in modules)
    train_model(source).save_weights(tmp_path / "model.weights.h5")
    build_optimizer(target).load_weights(tmp_path / "model.weights.h5")
    assert target.optimizer.iterations.numpy() == source.optimizer.iterations.numpy() > 0
    actual, expected = (read_values(model.optimizer.variables) for model in (target, source))
    assert_close(actual, expected, 0)
    target.optimizer.set_weights(expected)


@parametrize_wrapped
def test_half_precision_nadam_resumes_from_state_tree_and_checkpoint(is_wrapped, tmp_path):
    source, *targets = (
        build_optimizer(create_half_precision_model(is_wrapped, "nadam", seed)) for seed in range(3)
    )
    targets[0].set_state_tree(train_model(source).get_state_tree())
    transfer_state(source, targets[1], "checkpoint", tmp_path).assert_consumed()
    expected = read_masters(train_model(source))
    for target in targets:
        assert_bitwise_equal(read_masters(train_model(target)), expected)


@parametrize_wrapped
def test_masters_survive_a_load_before_build(is_wrapped, tmp_path):
    source = train_model(create_half_precision_model(is_wrapped))
    target = create_half_precision_model(is_wrapped, seed=1)
    transfer_state(source, target, "weights", tmp_path)
    assert_bitwise_equal(read_masters(build_optimizer(target)), read_masters(source))


def test_load_before_build_keeps_masters_and_skips_the_rest_as_keras_does(tmp_path):
    source = train_model(create_half_precision_model(False, "adam"))
    target = create_chain(keras_opt.Adam(0.5), dtype="bfloat16", seed=1)
    with pytest.warns(UserWarning, match="Skipping variable loading.*optimizer.build"):
        transfer_state(source, target, "weights", tmp_path)
    assert_bitwise_equal(read_masters(build_optimizer(target)), read_masters(source))
    assert read_values(target.optimizer.variables[:2]) == [0, 0.5]


@parametrize_wrapped
def test_set_weights_takes_values_with_or_without_masters(is_wrapped):
    source = train_model(create_half_precision_model(is_wrapped, "adam"))
    target = build_optimizer(create_half_precision_model(is_wrapped, "adam"))
    values, stock_count = read_values(source.optimizer.variables), 14 + 4 * is_wrapped
    assert len(values) == stock_count + 6
    for count in stock_count, len(values):
        target.optimizer.set_weights(values[:count])
        assert_bitwise_equal(read_values(target.optimizer.variables)[:count], values[:count])
    with pytest.raises(ValueError, match=f"{stock_count} variables. Received 3"):
        target.optimizer.set_weights(values[:3])


# Copies.


def round_trip_pickle(optimizer):
    return pickle.loads(pickle.dumps(optimizer))


@parametrize_wrapped
@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, round_trip_pickle, lambda x: copy.deepcopy(round_trip_pickle(x))],
    ids=["deepcopy", "pickle", "copy_of_copy"],
)
def test_copied_optimizer_continues_bitwise(clone, is_wrapped):
    weights, other_weights = (create_variables([(70, 70), (3,)], "bfloat16") for _ in range(2))
    optimizer = wrap_optimizer(keras_opt.Nadam(0.1, state_dtype="int8", use_ema=True), is_wrapped)
    batches = create_gradients(weights, 2)
    values = apply_gradients(optimizer, weights, batches)
    for weight, value in zip(other_weights, values, strict=True):
        weight.assign(value)
    copied = clone(optimizer)
    assert int(copied.iterations) == 2
    apply_gradients(copied, other_weights, batches, "graph")
    apply_gradients(optimizer, weights, batches)
    assert_bitwise_equal(read_values(copied.variables), read_values(optimizer.variables))


# Checkpoints.


@parametrize_wrapped
@pytest.mark.parametrize("is_built", [False, True], ids=["deferred", "built"])
@pytest.mark.parametrize(
    ("config_name", "dtype"), [("rmsprop_momentum", "bfloat16"), ("nadam", "float32")]
)
def test_stock_checkpoint_is_consumed_and_converted(
    config_name, dtype, is_built, is_wrapped, tmp_path
):
    weights = create_variables([(3, 2), (2,)], dtype)
    source, target = (create_optimizer(config_name, x, use_ema=True) for x in ("stock", "fused"))
    if is_wrapped:
        source = keras.optimizers.LossScaleOptimizer(source, 2.0)
        target = keras_opt.LossScaleOptimizer(target)
    apply_gradients(source, weights, create_gradients(weights, 2))
    path = tf.train.Checkpoint(weights=weights, optimizer=source).write(tmp_path / "c")
    if is_built:
        target.build(weights)
    checkpoint = tf.train.Checkpoint(weights=weights, optimizer=target)
    status = checkpoint.read(path)
    status.assert_existing_objects_matched()
    target.build(weights)
    status.assert_consumed()
    for actual, expected in zip(target.variables, source.variables, strict=False):
        np.testing.assert_array_equal(np.float64(actual.numpy()), np.float64(expected.numpy()))


def test_stock_checkpoint_follows_its_layer_after_freezing_changes(tmp_path):
    source = train_model(create_chain(keras.optimizers.Adam(), frozen_index=0))
    target = build_optimizer(create_chain(keras_opt.Adam(), frozen_index=2, names="xyz", seed=1))
    with pytest.warns(UserWarning, match="x/kernel"):
        status = transfer_state(source, target, "checkpoint", tmp_path).expect_partial()
    assert_bitwise_equal(target.get_weights(), source.get_weights())
    assert_bitwise_equal(read_layer_state(target, 1), read_layer_state(source, 1))
    with pytest.raises(AssertionError, match="not bound"):
        status.assert_existing_objects_matched()


def test_checkpoint_of_only_an_optimizer_restores_its_weights_by_path(tmp_path):
    weights, other_weights = (create_variables([(2,), (2,)], seed=seed) for seed in range(2))
    source, target = create_optimizer("momentum"), create_optimizer("momentum")
    apply_gradients(source, weights, create_gradients(weights, 1))
    target.build(other_weights[::-1])
    path = tf.train.Checkpoint(optimizer=source).write(tmp_path / "c")
    tf.train.Checkpoint(optimizer=target).read(path).assert_consumed()
    assert_bitwise_equal(read_values(other_weights), read_values(weights))
    assert_bitwise_equal(read_values(target.variables[:1:-1]), read_values(source.variables[2:]))


@parametrize_file_kind
def test_later_format_is_rejected_before_any_write(kind, tmp_path, monkeypatch):
    source = train_model(create_chain(keras_opt.Adam()))
    target = build_optimizer(create_chain(keras_opt.Adam()))
    checkpoint_path = tmp_path / "c"
    with monkeypatch.context() as patch:
        patch.setattr("keras_opt._state.serialization.FORMAT_VERSION", 99)
        source.save_weights(tmp_path / "model.weights.h5")
        tf.train.Checkpoint(model=source).write(checkpoint_path)
    with pytest.raises(ValueError, match="format 99"):
        if kind == "weights":
            target.load_weights(tmp_path / "model.weights.h5")
        else:
            tf.train.Checkpoint(model=target).read(str(checkpoint_path))
    assert int(target.optimizer.iterations) == 0


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_build_inside_a_replica_restores_every_replica(mode, mirrored_strategy, tmp_path):
    weights, source = create_variables([(3,)], "bfloat16"), create_optimizer("nadam")
    batches = create_gradients(weights, 1)
    apply_gradients(source, weights, batches)
    path = tf.train.Checkpoint(weights=weights, optimizer=source).write(tmp_path / "c")
    with mirrored_strategy.scope():
        mirrored_weights, target = create_variables([(3,)], "bfloat16"), create_optimizer("nadam")
    tf.train.Checkpoint(weights=mirrored_weights, optimizer=target).read(path)
    halves = [gradient / 2 for gradient in batches[0]]
    compile_for_mode(
        mode, lambda: mirrored_strategy.run(target.apply, (halves, mirrored_weights))
    )()
    apply_gradients(source, weights, batches)
    for actual, expected in zip(target.variables, read_values(source.variables), strict=True):
        copies = mirrored_strategy.experimental_local_results(actual.value)
        assert_bitwise_equal(read_values(copies), [expected] * 2)


def test_checkpoint_inside_a_saved_model_restores_state(tmp_path):
    source, target = tf.Module(), tf.Module()
    for seed, module in enumerate([source, target]):
        module.weight, module.optimizer = tf.Variable([1.0, seed]), create_optimizer("momentum")
        module.optimizer.build([module.weight])
    source.optimizer.apply([tf.ones([2])])
    tf.saved_model.save(source, str(tmp_path))
    tf.train.Checkpoint(target).restore(str(tmp_path)).expect_partial()
    assert_bitwise_equal(
        *(read_values([x.weight, *x.optimizer.variables]) for x in (target, source))
    )


def test_members_of_a_multi_optimizer_follow_their_layer(tmp_path):
    source, target = (
        build_optimizer(
            create_chain(
                keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(keras_opt.Adam())),
                frozen_index,
                dtype="bfloat16",
            )
        )
        for frozen_index in (0, 2)
    )
    with pytest.warns(UserWarning, match="a/kernel"):
        transfer_state(train_model(source), target, "weights", tmp_path)
    assert_bitwise_equal(read_layer_state(target, 1), read_layer_state(source, 1))
    assert not any(value.any() for value in read_layer_state(target, 0))


# Memory.


def test_saving_and_loading_hold_one_array_at_a_time(tmp_path):
    layers = [keras.layers.Dense(256, use_bias=False) for _ in range(16)]
    model = keras.Sequential([keras.Input((256,)), *layers])
    model.compile(keras_opt.Adam(), "mse")
    state_bytes = sum(x.numpy().nbytes for x in build_optimizer(model).optimizer.variables)

    def measure_peak_bytes():
        tracemalloc.start()
        try:
            transfer_state(model, model, "weights", tmp_path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # One measurement can include an unrelated allocation, such as an interpreter table that grows.
    assert min(measure_peak_bytes(), measure_peak_bytes()) < state_bytes / 3


@parametrize_wrapped
def test_dropped_optimizer_frees_loaded_state_without_garbage_collection(is_wrapped):
    weights = create_variables([(2,)], "bfloat16")
    source = wrap_optimizer(keras_opt.Adam(), is_wrapped)
    source.build(weights)
    optimizer = copy.deepcopy(source)
    gc.collect()
    gc.disable()
    try:
        optimizer.build(weights)
        references = [weakref.ref(variable) for variable in optimizer.variables]
        del optimizer
        assert [reference() is None for reference in references] == [True] * len(references)
    finally:
        gc.enable()


# Arguments.


@pytest.mark.parametrize("value", ["false", 1.5, [True]])
def test_lazy_option_must_be_boolean(value):
    with pytest.raises((TypeError, ValueError), match="lazy"):
        keras_opt.Adam().set_weight_options(lazy=value)


def test_error_for_a_pattern_that_matches_only_frozen_weights_names_that_cause():
    model = create_chain(keras_opt.Adam(), frozen_index=0)
    model.optimizer.set_weight_options(var_names="a/", l2=0.1)
    with pytest.raises(ValueError, match=r"'a/'.*only frozen weights"):
        build_optimizer(model)
