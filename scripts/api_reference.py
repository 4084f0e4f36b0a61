"""Writes docs/api.md from the signatures and docstrings: `python -m scripts.api_reference`."""

import annotationlib
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import griffe

import keras_opt
import tf_ops
from keras_opt.optimizers.base import FusedOptimizer

PAGE_PATH = Path(__file__).parents[1] / "docs/api.md"

# The members of an optimizer that Keras lacks, or that behave differently from Keras's.
_OPTIMIZER_MEMBERS = (
    "set_weight_options",
    "summary",
    "reset_state",
    "regularization_loss",
    "master_weight",
    "grad_norm",
    "skipped_steps",
    "finalize_variable_values",
)


def _parse_docstring(member: object) -> list[griffe.DocstringSection]:
    return griffe.Docstring(inspect.getdoc(member) or "").parse("google", warnings=False)


def _get_arguments(member: object) -> dict[str, str]:
    sections = [x for x in _parse_docstring(member) if x.kind.value == "parameters"]
    return {item.name: item.description for section in sections for item in section.value}


def _format_signature(name: str, function: Callable[..., object]) -> str:
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    tokens = f"{name}{inspect.Signature(parameters)}".split(", ")
    lines = [tokens[0]]
    for token in tokens[1:]:
        lines[-1] += ","
        if len(lines[-1]) + len(token) > 95:
            lines.append("   ")
        lines[-1] += f" {token}"
    return "\n".join(["```text", *lines, "```"])


def _format_list(descriptions: Mapping[str, str]) -> str:
    return "\n".join(f"- `{key}`: {' '.join(text.split())}" for key, text in descriptions.items())


def _format_member(
    name: str, member: object, omitted: Collection[tuple[str, str]] = ()
) -> Iterator[str]:
    """Yields the paragraphs for `member`, without the `(argument, description)` pairs `omitted`."""
    yield f"### `{name}`"
    if callable(member):
        yield _format_signature(name, member)
    for section in _parse_docstring(member):
        match section.kind.value:
            case "text":
                # A sample marked `python` must run by itself, which these fragments do not.
                yield re.sub("^```python$", "```py", section.value, flags=re.MULTILINE)
            case "parameters":
                arguments = _get_arguments(member).items()
                yield _format_list(dict(pair for pair in arguments if pair not in omitted))
            case "attributes":
                yield "Attributes:"
                yield _format_list({item.name: item.description for item in section.value})
            case "admonition":
                yield f"{section.title}: {section.value.description}"
            case kind:
                for item in section.value:
                    exception = f" `{item.annotation}`" if kind == "raises" else ""
                    yield f"{kind.title()}{exception}: {item.description}"


def _generate_paragraphs() -> Iterator[str]:
    members = {name: getattr(keras_opt, name) for name in sorted(keras_opt.__all__)}
    optimizers = {
        name: member
        for name, member in members.items()
        if isinstance(member, type) and issubclass(member, FusedOptimizer)
    }
    shared = [
        pair
        for pair in _get_arguments(keras_opt.Adam).items()
        if sum(pair in _get_arguments(x).items() for x in optimizers.values()) > len(optimizers) / 2
    ]
    yield "# API reference"
    yield "`make docs` generates this page from the docstrings."
    yield "## Optimizers"
    yield "These arguments mean the same in every optimizer that does not describe them itself:"
    yield _format_list(dict(shared))
    for name, optimizer in optimizers.items():
        yield from _format_member(f"keras_opt.{name}", optimizer, shared)
    yield "## Methods and attributes of every optimizer"
    for name in _OPTIMIZER_MEMBERS:
        yield from _format_member(f"optimizer.{name}", getattr(FusedOptimizer, name))
    yield "## Loss scaling, callbacks, conversion and adapters"
    for name, member in members.items():
        if callable(member) and name not in optimizers:
            yield from _format_member(f"keras_opt.{name}", member)
    yield "## Ops for TensorFlow graphs"
    for name in tf_ops.__all__:
        yield from _format_member(f"tf_ops.{name}", getattr(tf_ops, name))


def render_page() -> str:
    return "\n\n".join(filter(None, _generate_paragraphs())) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
