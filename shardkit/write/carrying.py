"""What a dataset that is the source of a conversion passes on: its encoding, its constants, and its bytes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import IO, Any

from shardkit.errors import UsageError
from shardkit.formats.record import Payload
from shardkit.formats.schema import Field, Normalization
from shardkit.pixels.content import suffix_of
from shardkit.sources.protocol import Listing
from shardkit.sources.shard_values import StoredValue
from shardkit.write.pixel_options import PixelOptions


def carried_options(options: PixelOptions, given: Mapping[str, Any], listing: Listing) -> PixelOptions:
    """`options`, with the source's way of storing pixels wherever none is given and the others allow it."""
    declared = [field for split in listing.splits.values() for field in split.declared.values()]
    stored = [
        field for field in declared if field.role == "image" or (field.role, field.encoding) == (None, "original")
    ]
    stored = stored or [field for field in declared if field.role == "mask"]
    if not (ways := {(field.encoding, field.tile) for field in stored}):
        return options
    colors = {field.color or "keep" for field in stored if field.role == "image"}
    # Arrays keep their channels anyway. Files and video frames would be taken to RGB.
    if options.color is None and len(colors) == 1 and any(field.color or field.is_video for field in stored):
        options = replace(options, color=colors.pop())
    encoding, tile = ways.pop()
    if ways or options.tile or given.get("encode") not in (None, "original"):
        return options
    if encoding == "original":
        is_kept = not (options.geometry.axes or options.dtype or given.get("transform"))
        return replace(options, encode="original") if is_kept else options
    if encoding != "raw":
        return replace(options, encode=encoding) if options.dtype in (None, stored[0].dtype) else options
    return replace(options, tile=tile) if options.encode == "raw" else options


def carried_field(field: Field, stored: Field | None, like: Field | None, options: PixelOptions) -> Field:
    """An image field with the normalisation that it has in the source, unless new constants replace deferred ones."""
    if like is not None and not options.normalizes and (stored is None or not stored.is_normalized):
        stored = like if like.normalization else stored  # It may have come by its constants in this same way.
    if stored is None or (how := stored.normalization) is None or (how.deferred and options.normalizes):
        return field
    if how.deferred:
        if max(len(how.mean), len(how.std)) not in (1, field.shape[-1]):
            raise UsageError(
                f"{field.name!r} has constants for {len(how.mean)} channels, which the Loader applies, and would now "
                f"have {field.shape[-1]}. Give new ones with --normalize."
            )
        return replace(field, normalization=how)
    if field.shape[-1] != stored.shape[-1]:
        raise _already_normalized(field)
    return replace(field, dtype=options.dtype or stored.dtype, normalization=how)


def refuse_second_normalization(declared: Mapping[str, Field], options: PixelOptions) -> None:
    for field in declared.values():
        if field.is_normalized and (options.normalizes or options.defers):
            raise _already_normalized(field)


def _already_normalized(field: Field) -> UsageError:
    return UsageError(
        f"{field.name!r} is already normalised in the source, so it takes no --normalize, --window, --color, "
        "--encode or integer --dtype. Leave them out, or convert from the original files."
    )


def copied(field: Field, value: StoredValue, options: PixelOptions, spool: Callable[[], IO[bytes]]) -> Payload | None:
    """The stored bytes themselves, if nothing asks for a change to them or to their statistics."""
    stored = value.field
    changes = ("resize", "crop", "pad", "quality") if field.role == "image" else ("resize", "crop", "pad", "mask_map")
    is_measured = field.role == "mask" or value.measures.moments is not None
    if options.given(changes) or _storage(field) != _storage(stored) or not is_measured:
        return None
    if field.role == "image" and field.shape[-1] != value.shape[-1]:
        return None
    if field.role == "mask" and value.measures.foreground is None and field.encoding == "original":
        return None  # Indexed in place, so never measured.
    payload = Payload((), value.shape, spool=spool() if field.is_video else None)
    try:
        for part in value.parts():
            payload.add(part)
            payload.suffix = payload.suffix or (suffix_of(part) if field.encoding != "raw" else None) or ""
    except BaseException:
        payload.close()
        raise
    return payload


def _storage(field: Field) -> tuple[Any, ...]:
    how = field.normalization or Normalization(deferred=True)
    effect = how if not how.deferred else (how.low, how.high) if how.clip else None
    return field.role, field.dtype, field.axes, field.encoding, field.color, field.tile, effect
