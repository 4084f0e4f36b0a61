"""Reference implementations of the raw step ops, in float64 NumPy.

Each asserts that its arguments are valid. The flag values and operand layouts are written out here,
independently of `tf_ops.step`, because SavedModels store them.
"""

import numpy as np

from tf_ops.step import RULES, decode_int8

GRADIENT, SPARSE, LAZY, MASTER, ACCUMULATOR, AVERAGE, WITHIN_ROWS, STOCHASTIC, RESET_ACCUMULATOR = (
    1 << bit for bit in range(9)
)
CORRECTION, ROUND_WEIGHT = 512, 1024
NO_ROW = 2**63 - 1


def to_float64(x):
    return np.array(x, np.float64)


def compute_norm(g, unscale, accumulated):
    if accumulated is None:
        return np.linalg.norm(g.ravel()) * abs(unscale)
    return np.linalg.norm((g * unscale + accumulated).ravel())


def scatter_rows(sums, rows, shape):
    """Returns the dense gradient, and a mask of the elements whose row is in `rows`."""
    assert sums.shape == (len(rows), *shape[1:])
    valid_rows = rows[rows != NO_ROW]
    assert list(rows[: len(valid_rows)]) == sorted(set(valid_rows) & set(range(shape[0])))
    dense, is_present = np.zeros(shape), np.zeros(shape, bool)
    dense[valid_rows], is_present[valid_rows] = sums[: len(valid_rows)], True
    return dense, is_present


def _apply_rule(name, arguments, learning_rate, g, w, slots):
    if name == "Sgd":
        momentum, nesterov = arguments
        if 0 not in slots:
            return w - learning_rate * g, {}
        velocity = momentum * slots[0] - learning_rate * g
        delta = momentum * velocity - learning_rate * g if nesterov else velocity
        return w + delta, {0: velocity}
    assert name == "Adagrad"
    (epsilon,) = arguments
    squares = slots[0] + g * g
    return w - learning_rate * g / np.sqrt(squares + epsilon), {0: squares}


def _decode_slot(state, rule_name, slot_index, blocks_within_rows, shape):
    rule = RULES[rule_name]
    return decode_int8(state, rule, rule.slot_names[slot_index], blocks_within_rows, shape).numpy()


def compute_apply(
    variables, scalars, options, clip_factors, gradients, rows, rule, slots, **attributes
):
    """Returns the norms, followed by the new value of each variable (None for int8 state)."""
    assert (scalars.ndim, options.ndim, clip_factors.ndim) == (1, 2, 1)
    assert slots == 1 or (rule, slots) == ("Sgd", 0)
    assert len(clip_factors) in (0, len(attributes["flags"]))
    action, unscale, accumulation_steps, clip_value, learning_rate = scalars[:5]
    ema_momentum, overwrite, *arguments = scalars[6:]
    new_values = [None if x.dtype == np.int8 else to_float64(x) for x in variables]
    remaining_indices, gradients, rows = list(range(len(variables))), list(gradients), list(rows)
    norms = []

    def take_variable(shape=None):
        i = remaining_indices.pop(0)
        assert shape is None or new_values[i] is None or new_values[i].shape == shape
        return i

    def take_weight(flags, shape=None):
        """Returns the indices of a weight and its master weight, and the reconciled value."""
        i = take_variable(shape)
        assert (flags & (MASTER | CORRECTION | ROUND_WEIGHT)).bit_count() <= 1
        if flags & CORRECTION:
            # A correction is below the tolerance of a half-precision result.
            correction = variables[take_variable()]
            assert (correction.dtype, correction.shape) == (np.int8, variables[i].shape)
        if not flags & MASTER:
            return [i], new_values[i]
        k = take_variable(new_values[i].shape)
        rounds_to_weight = new_values[k].astype(variables[i].dtype) == variables[i]
        return [i, k], np.where(rounds_to_weight, new_values[k], new_values[i])

    def store_value(indices, value, mask=True):
        for i in indices:
            if new_values[i] is not None and action in (1, 2):
                new_values[i] = np.where(mask, value, new_values[i])

    columns = attributes["flags"], attributes["positions"], attributes["decays"]
    for entry, (flags, option_index, decay_count) in enumerate(zip(*columns, strict=True)):
        assert 0 <= flags < 2 * ROUND_WEIGHT and option_index >= 0 and decay_count >= 0
        coupled_decay, weight_decay, learning_rate_scale = options[option_index, :3]
        assert learning_rate_scale == 1 or action not in (1, 2)
        weight, w = take_weight(flags)
        slot_indices = {
            k: take_variable(w.shape) for k in range(3) if flags & GRADIENT and slots >> k & 1
        }
        accumulator = [take_variable(w.shape)] if flags & ACCUMULATOR else []
        accumulated = new_values[accumulator[0]] if accumulator else None
        norms.append(0)
        if flags & GRADIENT:
            g, is_updated = to_float64(gradients.pop(0)), np.ones(w.shape, bool)
            if flags & SPARSE:
                g, is_present = scatter_rows(g, rows.pop(0), w.shape)
                if flags & LAZY:
                    pending = accumulated != 0 if accumulator else is_present
                    is_updated = is_present | pending.any(tuple(range(1, w.ndim)), keepdims=True)
            assert g.shape == w.shape
            norms[-1] = compute_norm(g, unscale, accumulated) if action in (1, 2) else 0
            g = g * unscale + (accumulated if accumulator else 0)
            store_value(accumulator, g, action == 1)
            g = g / (accumulation_steps if accumulator else 1)
            g = g * (clip_factors[entry] if clip_factors.size else 1)
            g = np.clip(g, -clip_value, clip_value) if clip_value > 0 else g
            g = g + (coupled_decay * w if coupled_decay else 0)
            state = {
                k: _decode_slot(variables[i], rule, k, bool(flags & WITHIN_ROWS), w.shape)
                if new_values[i] is None
                else new_values[i]
                for k, i in slot_indices.items()
            }
            decayed = w * (1 - weight_decay * learning_rate) ** decay_count
            updated, state = _apply_rule(rule, arguments, learning_rate, g, decayed, state)
            is_updated = is_updated & (action == 2)
            w = np.where(is_updated, updated, w)
            store_value(weight, w, is_updated)
            for k in slot_indices.keys() & state.keys():
                store_value([slot_indices[k]], state[k], is_updated)
        store_value(accumulator, 0, action == 2 and bool(flags & RESET_ACCUMULATOR))
        if flags & AVERAGE:
            average, old_average = take_weight(flags, w.shape)
            new_average = ema_momentum * old_average + (1 - ema_momentum) * w
            store_value(average + (weight if overwrite else []), new_average)
    assert not (remaining_indices or gradients or rows)
    return [to_float64(norms if attributes["measure"] else []), *new_values]


def compute_update(scalars, options, gradient, values, rule):
    attributes = {"flags": [GRADIENT], "positions": [0], "decays": [1], "measure": False}
    slots = 2 ** (len(values) - 1) - 1
    return compute_apply(
        values, scalars, options, to_float64([]), [gradient], [], rule, slots, **attributes
    )[1:]


def compute_measure(unscale, gradients, accumulators, rows, flags):
    assert unscale.ndim == 0
    accumulators, rows, norms = list(accumulators), list(rows), []
    for flag, g in zip(flags, map(to_float64, gradients), strict=True):
        accumulated = accumulators.pop(0) if flag & ACCUMULATOR else np.zeros_like(g)
        if flag & ACCUMULATOR and flag & SPARSE:
            g, _ = scatter_rows(g, rows.pop(0), accumulated.shape)
        assert g.shape == accumulated.shape
        norms.append(compute_norm(g, unscale, accumulated if flag & ACCUMULATOR else None))
    assert not (accumulators or rows)
    return [to_float64(norms)]


def compute_sum_rows(values, indices, row_count, **_):
    assert indices.shape == values.shape[:1] != ()
    assert all(0 <= i < (NO_ROW if row_count < 0 else row_count) for i in indices.tolist())
    unique, inverse = np.unique(indices, return_inverse=True)
    sums = np.zeros(values.shape)
    np.add.at(sums, inverse, to_float64(values))
    return [sums, np.int64([*unique, *[NO_ROW] * (len(indices) - len(unique))])]


def compute_sum_rows_n(values, indices, row_count, **_):
    sums, rows = zip(*map(compute_sum_rows, values, indices, row_count, strict=True), strict=True)
    return [*sums, *rows]


def _get_block_layout(shape, within_rows):
    """Returns the block index of each element, and the size of the int8 state in bytes."""
    size = int(np.prod(shape))
    width = size // shape[0] if within_rows and len(shape) and size else max(size, 1)
    row, column = np.divmod(np.arange(size), width)
    blocks = row * -(-width // 256) + column // 256
    return blocks, size + len(set(blocks)) + within_rows


def get_state_size(shape, within_rows):
    return _get_block_layout(shape, within_rows)[1]


def compute_decode_state(state, rule, slot, blocks_within_rows, sizes):
    blocks, length = _get_block_layout(sizes, blocks_within_rows)
    assert state.shape == (length,) and 0 <= slot < 3 and rule in ("Sgd", "Adagrad")
    data = state.view(np.uint8).astype(int)
    codes, exponents = data[: len(blocks)], data[len(blocks) + blocks]
    signed = (rule, slot) != ("Adagrad", 0)
    magnitudes, signs = (codes & 127, 1 - 2 * (codes >> 7)) if signed else (codes, 1)
    powers = (magnitudes >> 3) - (15 if signed else 31) + exponents - 127
    values = signs * (magnitudes > 0) * (1 + (magnitudes & 7) / 8) * 2.0**powers
    return [np.where(exponents == 255, np.nan, values).reshape(sizes)]
