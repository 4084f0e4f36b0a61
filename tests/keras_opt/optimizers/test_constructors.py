"""Each constructor repeats the arguments of its stock class, and documents all of its own."""

import inspect
import re

import keras
import pytest

import keras_opt
from tests.support.training import CORRECTED_CONFIGS, OPTIMIZER_CONFIGS

CLASS_NAMES = {name for name, _ in (OPTIMIZER_CONFIGS | CORRECTED_CONFIGS).values()}
pytestmark = pytest.mark.parametrize("name", sorted(CLASS_NAMES))


def get_positional_defaults(cls):
    parameters = inspect.signature(cls).parameters.values()
    return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def test_positional_arguments_match_stock_class(name):
    expected = get_positional_defaults(getattr(keras.optimizers, name))
    assert get_positional_defaults(getattr(keras_opt, name)) == expected


def test_docstring_describes_every_argument(name):
    cls = getattr(keras_opt, name)
    documented = re.findall(r"^    (\w+): ", inspect.getdoc(cls), re.MULTILINE)
    assert documented == list(inspect.signature(cls).parameters)
