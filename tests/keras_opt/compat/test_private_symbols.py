"""The private Keras and TensorFlow symbols that `keras_opt` and `tf_ops` depend on.

After an upgrade, a failure here names the symbol that moved or changed its parameters. This module
imports neither package, so it still runs when the upgrade breaks their import.
"""

import ast
import inspect
import io
import pkgutil
import re
import weakref
from collections.abc import Mapping
from pathlib import Path

import keras
import pytest
import tensorflow as tf

ROOT = Path(__file__).parents[3]
COMPAT_FILES = [*(ROOT / "keras_opt/_compat").glob("*.py"), ROOT / "tf_ops/_compat.py"]

OPTIMIZER = "keras:optimizers.Optimizer"
WRAPPER = "keras:optimizers.LossScaleOptimizer"
PYTHON = "tensorflow.python"
XLA = "tensorflow.compiler.tf2xla.python.xla"

# Each symbol, with the leading parameters that our calls or overrides rely on.
SYMBOLS = {
    f"{OPTIMIZER}._all_reduce_sum_gradients": "self grads_and_vars",
    f"{OPTIMIZER}._apply_weight_decay": "self variables",
    f"{OPTIMIZER}._backend_apply_gradients": "self grads trainable_variables",
    f"{OPTIMIZER}._backend_increment_gradient_accumulators": "self grads acc_grads",
    f"{OPTIMIZER}._backend_maybe_overwrite_model_variables": "self trainable_variables",
    f"{OPTIMIZER}._backend_reset_gradient_accumulators": "self",
    f"{OPTIMIZER}._backend_update_step": "self grads trainable_variables learning_rate",
    f"{OPTIMIZER}._check_super_called": "self",
    f"{OPTIMIZER}._check_variables_are_known": "self variables",
    f"{OPTIMIZER}._clip_by_norm": "self values axes",
    f"{OPTIMIZER}._clip_gradients": "self grads",
    f"{OPTIMIZER}._delete_tracking": "self name",
    f"{OPTIMIZER}._distributed_tf_update_step": "self distribution grads_and_vars learning_rate",
    f"{OPTIMIZER}._filter_empty_gradients": "self grads vars",
    f"{OPTIMIZER}._get_current_learning_rate": "self",
    f"{OPTIMIZER}._get_variable_index": "self variable",
    f"{OPTIMIZER}._is_excluded_from_weight_decay": "self variable",
    f"{OPTIMIZER}._lookup_dependency": "self name cached_dependencies",
    f"{OPTIMIZER}._overwrite_model_variables_with_average_value": "self trainable_variables",
    f"{OPTIMIZER}._overwrite_variables_directly_with_gradients": "self grads vars",
    f"{OPTIMIZER}._track_trackable": "self trackable name overwrite",
    f"{OPTIMIZER}._track_variable": "self variable",
    f"{OPTIMIZER}._untrack_variable": "self variable",
    f"{OPTIMIZER}._update_model_variables_moving_average": "self trainable_variables",
    f"{OPTIMIZER}._use_weight_decay": "self variable",
    f"{OPTIMIZER}._var_key": "self variable",
    f"{OPTIMIZER}._overwrite_variable_with_gradient": "self variable",
    f"{WRAPPER}._common_apply": "self grads trainable_variables",
    f"{WRAPPER}._stateful_handle_finite_grads": "self grads trainable_variables",
    f"{WRAPPER}._stateful_handle_non_finite_grads": "self",
    f"{WRAPPER}._tf_apply": "self grads trainable_variables",
    f"{WRAPPER}._unscale_grads": "self grads variables",
    "keras:Model._get_metrics_result_or_logs": "self logs",
    "keras.src.backend.common.global_state:get_global_attribute": "name",
    "keras.src.saving.keras_saveable:KerasSaveable._obj_type": "self",
    "keras.src.saving.saving_lib:H5IOStore.get": "self path",
    "keras.src.utils.naming:to_snake_case": "name",
    "keras:Variable._initialize": "self value",
    "keras:Variable._initialize_with_initializer": "self initializer",
    "keras:Variable._maybe_initialize_trackable": "self",
    "keras.src.utils.tracking:is_tracking_enabled": "",
    "keras.src.utils.tracking:no_automatic_dependency_tracking": "fn",
    "tensorflow:Graph._variable_creator_scope": "self creator priority",
    "tensorflow:Tensor._shape_tuple": "self",
    "tensorflow:Module._trackable_children": "self save_type",
    "tensorflow:__internal__.distribute.strategy_supports_no_merge_call": "",
    "tensorflow:__internal__.eager_context.eager_mode": "",
    "tensorflow:__internal__.get_enclosing_xla_context": "",
    f"{PYTHON}.distribute.distribute_lib:get_update_replica_id": "",
    f"{PYTHON}.checkpoint.checkpoint:_CheckpointRestoreCoordinator.restore_saveables": "self",
    f"{PYTHON}.checkpoint.restore:CheckpointPosition.create_child_position": "self node_id",
    f"{PYTHON}.checkpoint.restore:CheckpointPosition.value_tensors": "self",
    "tensorflow:__internal__.tracking.wrap": "value",
    f"{PYTHON}.distribute.distribute_lib:_CrossReplicaThreadMode": "strategy",
    f"{PYTHON}.distribute.distribute_lib:_pop_per_thread_mode": "",
    f"{PYTHON}.distribute.distribute_lib:_push_per_thread_mode": "context",
    f"{PYTHON}.distribute.ps_values:AggregatingVariable": "",
    f"{PYTHON}.distribute.ps_values:CachingVariable": "",
    f"{PYTHON}.distribute.values:DistributedVariable._get_on_device_or_primary": "self",
    f"{PYTHON}.saved_model.save_context:in_save_context": "",
    "tensorflow:__internal__.types.Tensor": "",
    "tensorflow:__internal__.tracking.AutoTrackable": "",
    "tensorflow:__internal__.saved_model.load.register_revived_type": "identifier predicate",
    "tensorflow:__internal__.saved_model.load.VersionedTypeRegistration": (
        "object_factory version min_producer_version min_consumer_version"
    ),
    "tensorflow.core.protobuf.saved_object_graph_pb2:SavedObject": "",
    "tensorflow.core.protobuf.saved_object_graph_pb2:SavedUserObject": "",
    f"{PYTHON}.ops.resource_variable_ops:ResourceVariable._strided_slice_assign": "self begin end",
    "keras:Variable._copy_trackable_to_cpu": "self object_map",
    "keras:Variable._export_to_saved_model_graph": "self object_map tensor_map options",
    "keras:Variable._restore_from_tensors": "self restored_tensors",
    "keras:Variable._serialize_to_tensors": "self",
    "keras:Variable._write_object_proto": "self proto options",
    f"{PYTHON}.ops.parallel_for.pfor:RegisterPFor": "op_type",
    f"{PYTHON}.ops.parallel_for.pfor:_PforInput.stack_inputs": "self",
    f"{PYTHON}.ops.parallel_for.pfor:wrap": "tensor is_stacked",
    f"{PYTHON}.ops.ref_variable:RefVariable": "",
    "tensorflow.compiler.mlir.stablehlo.stablehlo:serialize_portable_artifact_str": "",
    "keras.src.saving.saving_lib:_load_state": "saveable weights_store assets_store inner_path",
    "keras.src.saving.saving_lib:_save_state": "saveable weights_store assets_store inner_path",
    "keras.src.saving.saving_lib:H5IOStore._get_h5_file": "self",
    "tensorflow:Variable._get_save_slice_info": "self",
    "tensorflow:Variable._set_save_slice_info": "self save_slice_info",
    f"{PYTHON}.eager.context:Context.get_server_def": "self",
    "tf_keras:Model._get_optimizer": "self optimizer",
    "tf_keras.callbacks:Callback._implements_train_batch_hooks": "self",
    "tf_keras.src.mixed_precision.loss_scale_optimizer:LossScaleOptimizerMetaclass": "",
    "tf_keras.src.mixed_precision.loss_scale_optimizer:LossScaleOptimizerV3": "",
    f"{XLA}:call_module": "args version module Tout Sout platforms",
    f"{XLA}:call_module_disable_check_platform": "",
    f"{XLA}:remove_dynamic_dimension_size": "",
}


def create_stock_nadam():
    optimizer = keras.optimizers.Nadam(use_ema=True, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay([keras.Variable(0.0)], ["bias"])
    optimizer.build([keras.Variable(1.0)])
    return optimizer


def create_stock_adafactor():
    optimizer = keras.optimizers.Adafactor()
    optimizer.build([keras.Variable(1.0)])
    return optimizer


def create_aggregating_variable():
    cls = pkgutil.resolve_name(f"{PYTHON}.distribute.ps_values:AggregatingVariable")
    return cls(tf.distribute.get_strategy(), tf.Variable(1.0), tf.VariableAggregation.SUM)


def create_caching_variable():
    return pkgutil.resolve_name(f"{PYTHON}.distribute.ps_values:CachingVariable")(tf.Variable(1.0))


def create_distributed_values():
    return pkgutil.resolve_name(f"{PYTHON}.distribute.values:DistributedValues")([1, 2])


def create_file_store():
    cls = pkgutil.resolve_name("keras.src.saving.saving_lib:H5IOStore")
    return cls(io.BytesIO(), mode="w").make("optimizer")


def create_multi_optimizer():
    optimizer = keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(keras.optimizers.SGD())
    )
    optimizer.build([keras.Variable(1.0)])
    return optimizer


def create_stock_schedule_free():
    optimizer = keras.optimizers.ScheduleFreeAdamW()
    optimizer.build([keras.Variable(1.0)])
    return optimizer


def create_compiled_tf_keras_model():
    model = pkgutil.resolve_name("tf_keras:Model")()
    model.compile("sgd")
    model.optimizer.build([tf.Variable(1.0)])
    return model


def create_tf_keras_file_entry():
    return pkgutil.resolve_name("tf_keras.src.saving.saving_lib:H5Entry")({})


def create_shard():
    return tf.__internal__.distribute.ShardedVariable([tf.Variable([1.0])]).variables[0]


# Each instance attribute, with a factory of its owner and the type that we expect.
ATTRIBUTES = [
    (create_stock_nadam, "_accumulated_gradients", list),
    (create_stock_nadam, "_distribution_strategy", tf.distribute.get_strategy().__class__),
    (create_stock_nadam, "_exclude_from_weight_decay", set),
    (create_stock_nadam, "_exclude_from_weight_decay_pattern", re.Pattern),
    (create_stock_nadam, "_iterations", keras.Variable),
    (create_stock_nadam, "_learning_rate", keras.Variable),
    (create_stock_nadam, "_model_variables_moving_average", list),
    (create_stock_nadam, "_tracker", pkgutil.resolve_name("keras.src.utils.tracking:Tracker")),
    (create_stock_nadam, "_trainable_variables", list),
    (create_stock_nadam, "_trainable_variables_indices", dict),
    (create_stock_nadam, "_u_product", keras.Variable),
    (create_stock_nadam, "_deferred_dependencies", dict),
    (create_stock_nadam, "_update_uid", int),
    (create_stock_nadam, "_variables", list),
    *((create_stock_adafactor, name, list) for name in ("_r", "_c", "_v")),
    (create_file_store, "_h5_entry_group", dict),
    (create_file_store, "_h5_entry_path", str),
    (create_multi_optimizer, "_inner_optimizers", list),
    (create_multi_optimizer, "_optimizer_map", Mapping),
    (create_multi_optimizer, "_var_to_optimizer_idx", Mapping),
    (create_stock_schedule_free, "_momentums", list),
    (create_stock_schedule_free, "_velocities", list),
    (lambda: keras.Variable(1.0), "_dtype", str),
    (lambda: keras.Variable(1.0), "_name", str),
    (lambda: keras.Variable(1.0), "_path", str),
    (lambda: keras.Variable(1.0), "_value", tf.Variable),
    (lambda: keras.Variable(1.0), "_should_act_as_resource_variable", bool),
    (lambda: tf.Variable(1.0), "_unique_id", str),
    (lambda: tf.Variable(1.0), "_in_graph_mode", bool),
    (create_shard, "_sharded_container", weakref.ref),
    (create_compiled_tf_keras_model, "_compile_config", object),
    (lambda: create_compiled_tf_keras_model().optimizer, "_index_dict", dict),
    (create_tf_keras_file_entry, "_group", dict),
    (create_distributed_values, "_values", tuple),
    (create_aggregating_variable, "_v", tf.Variable),
    (create_caching_variable, "_v", tf.Variable),
]


@pytest.mark.parametrize("symbol", SYMBOLS)
def test_symbol_exists_with_expected_parameters(symbol):
    function, expected = pkgutil.resolve_name(symbol), SYMBOLS[symbol].split()
    assert callable(function)
    if expected:
        assert list(inspect.signature(function).parameters)[: len(expected)] == expected


@pytest.mark.parametrize(
    ("create_owner", "name", "cls"), ATTRIBUTES, ids=[x[1] for x in ATTRIBUTES]
)
def test_attribute_has_expected_type(create_owner, name, cls):
    assert isinstance(getattr(create_owner(), name), cls)


def test_var_key_does_not_use_the_optimizer():
    variable = keras.Variable(1.0)
    expected = keras.optimizers.SGD()._var_key(variable.value)
    assert keras.optimizers.Optimizer._var_key(None, variable) == expected


def test_every_private_name_in_the_compatibility_modules_is_listed():
    used = set()
    for path in COMPAT_FILES:
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Attribute(value=ast.Name(id="self" | "sys")):
                    pass
                case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                    used.update(re.findall(r"^_[a-z]\w*$", name))
                case ast.ImportFrom(module=module, names=aliases):
                    if re.match(r"(keras|tensorflow)\.", module):
                        used.update(alias.name for alias in aliases)
    listed = {*re.findall(r"\w+", " ".join(SYMBOLS)), *(name for _, name, _ in ATTRIBUTES)}
    assert {"_var_key", "pfor"} <= used
    # Only a strategy that is connected to a cluster has this attribute.
    assert used - listed == {"_variable_partitioner"}
