"""Which fields and samples are kept: --fields and --only."""

from dataclasses import replace

import numpy as np

from shardkit.errors import DataError
from shardkit.sources.kinds import kind_of
from shardkit.sources.labels import label_columns, make_label
from shardkit.sources.names import base_name, counted, some, stem
from shardkit.sources.options import SourceOptions
from shardkit.sources.samples import Found


def choose_fields(found: Found, options: SourceOptions) -> None:
    """Make `label` from the fields that --label or --one-hot names, and apply --fields."""
    sources = label_columns(found, options)
    known = found.field_names()
    pairs = options.fields or [(name, name) for name in known if name not in sources]
    found.require((old for new, old in pairs if not (sources and new == old == "label")), "--fields")
    if sources and "label" in known and "label" not in sources and not options.fields:
        found.notices.append(f"{found.where}: its own field label is replaced. --fields NAME=label keeps it.")
    own_names, found.label_names = found.label_names, {}
    source = (sources[0] if options.label and len(sources) == 1 else "") if sources else dict(pairs).get("label", "")
    if source in own_names:
        found.label_names["label"] = own_names[source]
    if source != "label":
        found.empty_classes = ()

    for split, part in found.parts.items():
        fields = {new: part.fields[old] for new, old in pairs if old in part.fields}
        if sources:
            fields.pop("label", None)
            if label := make_label(found, part, sources, options):
                fields["label"] = label
        open_ended = None if options.fields else part.samples.open_ended
        found.parts[split] = replace(part, samples=replace(part.samples, fields=fields, open_ended=open_ended))


def aliases(name: str) -> tuple[str, ...]:
    """The ways in which a list may give a sample: its name or its file's, with or without extension."""
    name = name.replace("\\", "/").removeprefix("./")
    bare = stem(name) if kind_of(name) else name
    return name, bare, base_name(name), base_name(bare)


def choose_samples(found: Found, wanted: tuple[str, ...]) -> None:
    """Keep the samples that --only lists."""
    entries = {aliases(entry)[0] for entry in wanted}
    exact = {name for part in found.parts.values() for name in part.samples.names.values() if name in entries}
    loose, matched = entries - exact, set(exact)
    for split, part in list(found.parts.items()):
        numbers = []
        for number, name in enumerate(part.samples.names.values()):
            hits = loose.intersection(aliases(name)) if loose else set()
            if hits or name in exact:
                numbers.append(number)
                matched |= hits
        if numbers:
            found.parts[split] = part.take(np.array(numbers, np.int64))
        else:
            del found.parts[split]
        example = part.samples.name(0)
    if unknown := sorted(entries - matched):
        raise DataError(
            f"--only lists {counted(len(unknown), 'sample')} that {found.where} does not have: {some(unknown)}. "
            f"Give names such as {example}, or their stems."
        )
