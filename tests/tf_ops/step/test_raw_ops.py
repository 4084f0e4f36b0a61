"""A raw step op either returns the reference result, or raises and modifies no variable."""

import collections
import faulthandler
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, note, settings
from hypothesis import strategies as st

import tf_ops
from tests.support import step_reference as reference
from tests.support.assertions import assert_bitwise_equal
from tests.support.step_reference import (
    ACCUMULATOR,
    AVERAGE,
    CORRECTION,
    GRADIENT,
    LAZY,
    MASTER,
    NO_ROW,
    RESET_ACCUMULATOR,
    ROUND_WEIGHT,
    SPARSE,
    STOCHASTIC,
    WITHIN_ROWS,
)
from tests.support.training import compile_for_mode, read_values
from tf_ops._build.loader import raw_ops

FLOAT_DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
SHAPES = [(), (0,), (1,), (5,), (257,), (0, 3), (3, 0), (4, 1), (6, 17), (3, 300), (3, 2, 5)]
INTEGERS = [-(2**63), -2, -1, 0, 1, 2, 3, 7, 512, 2**31, 2**32 + 1, NO_ROW - 1, NO_ROW]
RULE_ARGUMENTS = {"Sgd": [0.5, 1.0], "Adagrad": [0.25]}
# The Python wrappers raise TypeError or ValueError for arguments that violate the op's signature.
EXPECTED_ERRORS = tf.errors.OpError, TypeError, ValueError


def generate_array(random, shape, dtype):
    """Returns values that are exact in every dtype, and positive, as a sum of squares must be."""
    return np.asarray(
        np.random.default_rng(random.getrandbits(32)).integers(1, 17, shape) / 8, dtype
    )


def get_compute_dtype(dtype):
    return np.float64 if dtype == np.float64 else np.float32


def generate_gradient(random, shape, dtype):
    """Returns the flags, the gradient, and a list that holds its row indices if it is sparse."""
    if not shape or random.random() < 0.5:
        return GRADIENT, generate_array(random, shape, dtype), []
    rows = sorted(random.sample(range(shape[0]), random.randint(0, shape[0])))
    rows = np.int64(rows + [NO_ROW] * random.randint(0, 2))
    sums = generate_array(random, (len(rows), *shape[1:]), get_compute_dtype(dtype))
    sums[rows == NO_ROW] = 0
    return GRADIENT | SPARSE | random.choice([0, LAZY]), sums, [rows]


def generate_rule_inputs(random):
    rule = random.choice(list(RULE_ARGUMENTS))
    action, clip_value = random.choice([0, 1, 2, 2, 2, 2]), random.choice([0, 0.5])
    scalars = [
        action,
        0.5,
        2,
        clip_value,
        0.25,
        3,
        0.75,
        random.randint(0, 1),
        *RULE_ARGUMENTS[rule],
    ]
    return {"rule": rule, "scalars": np.float64(scalars), "options": np.ones((2, 3))}


def generate_slot_count(random, rule_inputs):
    """Returns 0 or 1, which is also the slot bit mask. Only Sgd's slot is optional."""
    return random.randint(rule_inputs["rule"] != "Sgd", 1)


def generate_apply_call(random):
    weight_count, rule_inputs = random.randint(1, 3), generate_rule_inputs(random)
    slots = generate_slot_count(random, rule_inputs)
    call = {"variables": [], "gradients": [], "rows": [], "flags": []}
    for _ in range(weight_count):
        shape, dtype = random.choice(SHAPES), random.choice(FLOAT_DTYPES)
        compute_dtype = get_compute_dtype(dtype)
        optional_flags = (
            ACCUMULATOR,
            AVERAGE,
            WITHIN_ROWS,
            STOCHASTIC,
            RESET_ACCUMULATOR,
            random.choice([MASTER, CORRECTION, ROUND_WEIGHT]) * (dtype != compute_dtype),
        )
        flags = sum(flag for flag in optional_flags if random.random() < 0.4)
        weight = generate_array(random, shape, dtype)
        weights = [weight, weight.astype(np.float32)] if flags & MASTER else [weight]
        weights += [np.full(shape, 3, np.int8)] if flags & CORRECTION else []
        call["variables"] += weights
        if random.random() < 0.9:
            gradient_flags, gradient, rows = generate_gradient(random, shape, dtype)
            call["gradients"].append(gradient)
            call["rows"] += rows
            flags |= gradient_flags
            state = generate_array(random, shape, random.choice([dtype, compute_dtype]))
            if compute_dtype == np.float32 and random.random() < 0.3:
                flags |= WITHIN_ROWS * bool(flags & LAZY)
                state = np.zeros(
                    reference.get_state_size(shape, bool(flags & WITHIN_ROWS)), np.int8
                )
            call["variables"] += [state] * slots
        call["variables"] += (
            [generate_array(random, shape, compute_dtype)] if flags & ACCUMULATOR else []
        )
        call["variables"] += weights if flags & AVERAGE else []
        call["flags"].append(flags)
    return {
        **call,
        **rule_inputs,
        "clip_factors": generate_array(random, random.choice([0, weight_count]), np.float64),
        "slots": slots,
        "positions": [random.randint(0, 1) for _ in range(weight_count)],
        "decays": [random.randint(0, 2) for _ in range(weight_count)],
        "names": "a\nb",
        "measure": random.random() < 0.5,
    }


def generate_update_call(random):
    shape, dtype = random.choice(SHAPES), random.choice(FLOAT_DTYPES)
    rule_inputs = generate_rule_inputs(random)
    gradient, *weight_and_slots = (
        generate_array(random, shape, dtype)
        for _ in range(2 + generate_slot_count(random, rule_inputs))
    )
    return {"gradient": gradient, "values": weight_and_slots, **rule_inputs}


def generate_measure_call(random):
    call = {"unscale": np.array(-0.5), "gradients": [], "accumulators": [], "rows": [], "flags": []}
    for _ in range(random.randint(1, 3)):
        shape, dtype = random.choice(SHAPES), random.choice(FLOAT_DTYPES)
        flags, gradient, rows = generate_gradient(random, shape, dtype)
        if random.random() < 0.5:
            flags |= ACCUMULATOR
            call["accumulators"].append(generate_array(random, shape, get_compute_dtype(dtype)))
            call["rows"] += rows
        call["gradients"].append(gradient)
        call["flags"].append(flags)
    return call


def generate_sum_rows_call(random):
    shape, dtype = random.choice(SHAPES[1:]), random.choice(FLOAT_DTYPES)
    indices = [random.choice([0, 1, 2, 1024, 2**30]) for _ in range(shape[0])]
    return {
        "values": generate_array(random, shape, dtype),
        "indices": np.array(indices, random.choice([np.int32, np.int64])),
        "row_count": random.choice([-1, 2**30 + 1]),
        "owner": "table",
        "Tsums": tf.as_dtype(get_compute_dtype(dtype)),
    }


def generate_sum_rows_n_call(random):
    calls = [generate_sum_rows_call(random) for _ in range(random.randint(1, 3))]
    return calls[0] | {
        "values": [x["values"].astype(calls[0]["values"].dtype) for x in calls],
        "indices": [(x["indices"] % 7).astype(calls[0]["indices"].dtype) for x in calls],
        "row_count": [random.choice([-1, 7]) for _ in calls],
    }


def generate_format_attributes(random):
    return {
        "rule": random.choice(list(RULE_ARGUMENTS)),
        "slot": random.randint(0, 2),
        "blocks_within_rows": random.random() < 0.5,
    }


def generate_encode_state_call(random):
    return {
        "values": generate_array(random, random.choice(SHAPES), np.float32),
        **generate_format_attributes(random),
    }


def generate_decode_state_call(random):
    sizes, call = list(random.choice(SHAPES)), generate_format_attributes(random)
    length = reference.get_state_size(sizes, call["blocks_within_rows"])
    # These bytes are codes of both signs, and also exponents that the encoder can produce.
    state = np.uint8([random.randint(100, 135) for _ in range(length)]).view(np.int8)
    return {"state": state, "sizes": sizes, **call}


def mutate_value(random, value, name):
    if isinstance(value, list):
        if not value:
            return [1] if name == "sizes" else [generate_array(random, (1,), np.int64)]
        value, i = list(value), random.randrange(len(value))
        changes = [[], [value[i]] * 2] + [[mutate_value(random, value[i], name)]] * 4
        value[i : i + 1] = random.choice(changes)
        return value if random.random() < 0.9 else value[::-1]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return random.choice([value ^ 1 << random.randrange(10), random.choice(INTEGERS)])
    if isinstance(value, str):
        return random.choice([*RULE_ARGUMENTS, "", "sgd", "%s\n\n\0"])
    if isinstance(value, tf.DType):
        return random.choice([tf.float16, tf.float32, tf.float64])
    if value.size and name not in ("variables", "options", "state") and random.random() < 0.5:
        value = value.copy()
        invalid_value = (
            np.int64(random.choice(INTEGERS)) if value.dtype.kind == "i" else np.float64("nan")
        )
        value.flat[random.randrange(value.size)] = invalid_value.astype(value.dtype)
        return value
    dtype = random.choice([*FLOAT_DTYPES, np.int8, np.int32, np.int64, np.bool, np.complex64])
    resized = np.resize(value, random.choice(SHAPES)) if value.size else value
    converted = value.real.astype(np.float64).astype(dtype) if value.dtype != dtype else value
    return random.choice(
        [value[None], value.ravel(), value.ravel()[1:], value.T, resized, converted]
    )


def create_invalid_handle(random):
    """Returns a resource handle that does not refer to an initialized variable."""
    variant = random.randrange(4)
    if variant == 0:
        return tf.raw_ops.AnonymousHashTable(key_dtype=tf.int64, value_dtype=tf.float32)
    if variant == 1:
        return tf.raw_ops.MutexV2(shared_name="not_a_variable")
    if variant == 2:
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[5], shared_name="never_assigned")
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[5], shared_name="destroyed")
    tf.raw_ops.AssignVariableOp(resource=handle, value=tf.ones([5]))
    tf.raw_ops.DestroyResourceOp(resource=handle)
    return handle


def collect_handles(random, variables, corruption):
    """Returns the handles of `variables`, with a random range of them packed into one vector."""
    handles = [variable.handle for variable in variables]
    if corruption:
        i = random.randrange(len(handles))
        others = handles[:i] + handles[i + 1 :]
        handles[i] = (
            random.choice(others)
            if others and corruption == "alias"
            else create_invalid_handle(random)
        )
    start, end = sorted(random.randint(0, len(handles)) for _ in range(2))
    if start < end:
        handles[start:end] = [tf.raw_ops.Pack(values=handles[start:end])]
    return handles


def assert_results_close(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        if y is None:
            continue
        assert x.shape == y.shape
        if y.dtype == np.int64:
            np.testing.assert_array_equal(x, y)
        else:
            tolerance = 2**-6 if x.dtype.itemsize == 2 else 1e-4
            np.testing.assert_allclose(reference.to_float64(x), y, tolerance, tolerance)


def assert_matches_reference(name, call, results):
    if name == "encode_state":
        x, layout = call["values"], {key: call[key] for key in call.keys() - {"values"}}
        (decoded,) = reference.compute_decode_state(*results, sizes=x.shape, **layout)
        # A NaN makes its entire block NaN.
        assert np.isnan(decoded[np.isnan(x)]).all()
        is_compared = ~(np.isnan(decoded) & np.isnan(x).any())
        np.testing.assert_allclose(decoded[is_compared], x[is_compared], 1 / 16)
    else:
        assert_results_close(results, getattr(reference, f"compute_{name}")(**call))


CALL_GENERATORS = {
    "apply": generate_apply_call,
    "update": generate_update_call,
    "measure": generate_measure_call,
    "sum_rows": generate_sum_rows_call,
    "sum_rows_n": generate_sum_rows_n_call,
    "encode_state": generate_encode_state_call,
    "decode_state": generate_decode_state_call,
}


@pytest.mark.parametrize("name", CALL_GENERATORS)
@np.errstate(all="ignore")
def test_mutated_call_matches_reference_or_raises_without_writes(name):
    outcomes = collections.Counter()
    example_count = 800 if name == "apply" else 300

    @settings(max_examples=example_count, deadline=None, derandomize=True, database=None)
    @given(st.randoms(use_true_random=True))
    def check_call(random):
        call = CALL_GENERATORS[name](random)
        mutation_count = random.choice([0, 1, 1, 1, 2])
        for key in random.choices(list(call), k=mutation_count):
            call[key] = mutate_value(random, call[key], key)
        inputs = tf.nest.map_structure(
            lambda x: tf.constant(x) if isinstance(x, np.ndarray) else x, call
        )
        variables = [tf.Variable(x) for x in call.get("variables", [])]
        corruption = variables and random.choice(["alias", "resource_type", *[None] * 10])
        if variables:
            inputs["variables"] = collect_handles(random, variables, corruption)
        note(f"{call=}, {corruption=}")
        before = read_values(variables)
        try:
            results = tf.nest.flatten(getattr(raw_ops, f"keras_opt_{name}")(**inputs))
        except EXPECTED_ERRORS:
            assert mutation_count or corruption
            assert_bitwise_equal(read_values(variables), before)
            outcomes["rejected"] += 1
        else:
            assert not corruption
            if name == "decode_state" and max(call["sizes"], default=0) > 2**40:
                # TensorFlow supports empty shapes with such large dimensions, but NumPy does not.
                assert results[0].shape == call["sizes"] and 0 in call["sizes"]
            else:
                assert_matches_reference(name, call, read_values([*results, *variables]))
            outcomes["accepted" if mutation_count else "valid"] += 1

    check_call()
    assert min(outcomes[key] for key in ("rejected", "accepted", "valid")) > example_count / 10, (
        outcomes
    )


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_concurrent_updates_neither_deadlock_nor_lose_writes(mode):
    variables = [tf.Variable(tf.zeros([n])) for n in (3, 5000, 1, 70_000, 5000, 5000)]
    ones = {id(variable): tf.ones_like(variable) for variable in variables}
    step_count = 300

    def create_fused_job(*indices):
        selected = [variables[i] for i in indices]
        return lambda: tf_ops.apply_gradient_descent(
            selected, -1.0, [ones[id(x)] for x in selected]
        )

    def create_stock_job(i, use_locking):
        return lambda: tf.raw_ops.ResourceApplyGradientDescent(
            var=variables[i].handle,
            alpha=-1.0,
            delta=ones[id(variables[i])],
            use_locking=use_locking,
        )

    def create_stock_momentum_job(i, k):
        """Locks variables `i` and `k`, and adds one to variable `k`."""
        return lambda: tf.raw_ops.ResourceApplyMomentum(
            var=variables[i].handle,
            accum=variables[k].handle,
            lr=0.0,
            grad=ones[id(variables[k])],
            momentum=1.0,
            use_locking=True,
        )

    jobs = [
        create_fused_job(0, 1, 2, 3, 4, 5),
        create_fused_job(5, 4, 3, 2, 1, 0),
        create_fused_job(3, 1),
    ]
    jobs += [
        create_stock_job(1, True),
        create_stock_job(3, False),
        create_stock_momentum_job(4, 5),
        create_stock_momentum_job(5, 4),
    ]
    barrier = threading.Barrier(len(jobs))

    def repeat_job(job):
        run_step = compile_for_mode(mode, lambda: (job(), None)[1])
        barrier.wait()
        for _ in range(step_count):
            run_step()

    # A deadlocked kernel cannot be interrupted, so on timeout this dumps the stacks and exits.
    faulthandler.dump_traceback_later(300, exit=True, file=2)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(repeat_job, jobs))
    finally:
        faulthandler.cancel_dump_traceback_later()
    for variable, writer_count in zip(variables, [2, 4, 2, 4, 3, 3], strict=True):
        np.testing.assert_array_equal(variable, writer_count * step_count)
