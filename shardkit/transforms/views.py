"""`Views`, which makes several views of a sample from one read and one decode."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardkit.errors import UsageError
from shardkit.formats.roles import NO_ROLE
from shardkit.formats.schema import Field
from shardkit.read.locator import ClipLengths
from shardkit.read.sample import Sample
from shardkit.transforms.base import Branching, Compose, Function, Run, as_run, segments
from shardkit.transforms.layers import role_in, roles_in

STAND_INS: ContextVar[dict[str, list[str]]] = ContextVar("stand_ins")
"""Where Views, however deep in a user's function, tell a Loader what to batch in the samples that lack a `VIEW_FIELD`.

For each such key, the first of the listed fields that the sample has.
"""


class Views(Branching):
    """Replace the image with one for each keyword, made by that transform with draws of its own.

    Whatever else has a role, or is changed by a view, comes once for each view, as `VIEW_FIELD`.
    """

    def __init__(self, **views: Function) -> None:
        if not views:
            raise UsageError("Views needs a name and a transform for each view, as in Views(view1=t, view2=t).")
        self.views = {name: Compose([transform]) for name, transform in views.items()}

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        results = []
        for transform in self.views.values():
            if (result := transform(copy := detached(sample), rng)) is None:
                return result
            results.append(view_result(sample, copy, result))
        return self.joined(sample, results)

    def __repr__(self) -> str:
        return f"Views({', '.join(f'{name}={view.transforms[0]!r}' for name, view in self.views.items())})"

    def joined(self, sample: Mapping[str, Any], results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """One sample from what each view has made of it."""
        sources = dict(zip([None, *self.views], [sample, *results], strict=True))
        fields, values, described = getattr(sample, "fields", {}), {}, {}
        for key, (view, name) in self._sources(sample, results).items():
            values[key] = sources[view][name]
            if field := getattr(sources[view], "fields", fields).get(name):
                described[key] = replace(field, name=key) if view else field
        return Sample(values, described, sample.origin) if isinstance(sample, Sample) else values

    def renamed(self, fields: Mapping[str, Field]) -> dict[str, tuple[str, str]]:
        """For each name that built-in views give to one of these fields, the view and the field's own name."""
        sample = Sample(fields, fields)
        sources = self._sources(sample, [sample] * len(self.views))
        return {key: (view, name) for key, (view, name) in sources.items() if view}

    def _sources(
        self, sample: Mapping[str, Any], results: Sequence[Mapping[str, Any]]
    ) -> dict[str, tuple[str | None, str]]:
        """For each key of the joined sample, the view that gives it (None if it is shared), and its name there."""
        fields, stand_ins = getattr(sample, "fields", {}), STAND_INS.get({})
        roles = {**roles_in(sample), **{name: role_in(fields, name) for name in fields if name in sample}}
        lead = _lead([name for name, role in roles.items() if role.has_channels], list(sample))
        shared = [name for name in sample if roles.get(name, NO_ROLE) is NO_ROLE and not _is_length(fields.get(name))]
        sources: dict[str, Any] = {name: (None, name) for name in shared if any(name in made for made in results)}
        for view, result in zip(self.views, results, strict=True):
            for name, value in result.items():
                if name in shared and value is sample[name]:
                    continue
                key = view if name == lead else f"{view}_length" if name == f"{lead}_length" else f"{view}_{name}"
                if key in sources:
                    raise UsageError(f"The view {view!r} would replace the field {key!r}. Give the view another name.")
                sources[key] = view, name
                inner = stand_ins.get(name, [])  # Other Views may have made `name` in only some samples.
                if others := [name] * (name in shared) + [f"{view}_{other}" for other in inner] + inner:
                    stand_ins[key] = others
        return sources


def detached(sample: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with its own arrays, since a user's function may write into them."""
    copy = sample.copy() if isinstance(sample, Sample) else dict(sample)
    copy.update({name: value.copy() for name, value in sample.items() if isinstance(value, np.ndarray)})
    return copy


def view_result(sample: Mapping[str, Any], copy: Mapping[str, Any], result: Mapping[str, Any]) -> dict[str, Any]:
    """What a view made of a `detached` copy. Arrays without a role that it left alone are the sample's own again."""
    kept, roles = detached(result), roles_in(sample)
    for name, value in result.items():
        is_plain = isinstance(value, np.ndarray) and roles.get(name, NO_ROLE) is NO_ROLE
        if is_plain and value is copy.get(name) and kept[name].tobytes() == sample[name].tobytes():
            kept[name] = sample[name]
    return kept


def _is_length(field: Field | None) -> bool:
    return isinstance(field, ClipLengths)


def _lead(images: list[str], names: list[str]) -> str:
    if not images:
        raise UsageError(
            f"Views found no image among the fields {', '.join(map(repr, names))}. "
            "Convert with --image FIELD to say which it is, and keep it in the Loader's fields=."
        )
    return "image" if "image" in images else images[0]


def viewed_fields(transform: Function | None, fields: Mapping[str, Field]) -> Mapping[str, Field]:
    """The stored fields, and beside them those that any Views in a transform makes of them."""
    found = dict(fields)
    for step in segments(transform) if transform else ():
        if isinstance(step, Views) and any(field.is_image for field in fields.values()):
            found |= {key: replace(fields[name], name=key) for key, (_, name) in step.renamed(fields).items()}
    return found


class Program(NamedTuple):
    """A transform whose steps are all built in: one run, and then perhaps views, which are a run each."""

    first: Run
    views: Views | None
    runs: dict[str, Run]


def as_program(transform: Function) -> Program | None:
    """The transform as runs, if all of its steps are built in."""
    steps = segments(transform)
    views = steps.pop() if steps and type(steps[-1]) is Views else None
    assert views is None or isinstance(views, Views)
    runs = {name: as_run(segments(view)) for name, view in views.views.items()} if views else {}
    if (first := as_run(steps)) is None or None in runs.values() or not (steps or views):
        return None
    return Program(first, views, {name: run for name, run in runs.items() if run})
