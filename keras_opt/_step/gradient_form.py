"""The stages that the caller of `apply` has already run on its gradients.

Keras 3's `apply` has no argument for them, and a subclass may override it. So an adapter declares
them in a context, which the step reads.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple


class GradientForm(NamedTuple):
    """Describes the gradients of a call of `apply`.

    Attributes:
        is_reduced: Whether they are already summed across replicas.
        is_unscaled: Whether they are already divided by the dynamic loss scale.
    """

    is_reduced: bool = False
    is_unscaled: bool = False


_current_form: contextvars.ContextVar[GradientForm | None] = contextvars.ContextVar(
    "gradient_form", default=None
)


def get_gradient_form() -> GradientForm:
    return _current_form.get() or GradientForm()


@contextlib.contextmanager
def declare_gradient_form(form: GradientForm) -> Iterator[None]:
    with _current_form.set(form):
        yield
