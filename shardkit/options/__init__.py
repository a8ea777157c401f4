"""The options of a conversion. Each is declared once, here; its flag, help, parsing and storage follow from that."""

import difflib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardkit.errors import UsageError, redact
from shardkit.options import parsers
from shardkit.options.declaration import Option, OptionSet, option
from shardkit.options.parsers import MeanAndStd, choice, count, satisfying, switch, whole
from shardkit.text import shortened

SampleFunction = Callable[[dict[str, Any]], Any]
COLORS = ("rgb", "gray", "keep")
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
MAX_PIXELS = 250_000_000
MAX_SHARDS = 99_999
GROUPS = ("Shards", "Pixels", "Roles of fields", "Samples and labels", "Video", "The job", "Limits")
"""The headings of `--help`, in order."""

# The facts that the options under one heading have in common.
_shards = partial(option, group="Shards")
_pixels = partial(option, group="Pixels", like="taken", implies_images=True)
_geometry = partial(_pixels, metavar="S|HxW|DxHxW", part_of="geometry", rewrites=("image", "mask"))
_roles = partial(_pixels, group="Roles of fields")
_role = partial(_roles, parsers.field_names, "FIELD", default=())
_samples = partial(option, group="Samples and labels")
_video = partial(option, group="Video", applies_to="video", part_of="sampling", like="taken")
_job = partial(option, group="The job", store=None, append="ignored")
_limit = partial(option, group="Limits", append="taken")


# ruff: noqa: RUF009  # Each call below gives a dataclass field, not a shared default.
# fmt: off
@dataclass(frozen=True)
class JobOptions(OptionSet):
    """How the shards are laid out, and how the work is run."""

    format: str = _shards(parsers.text, "tar|tfrecord", "The container. Default: tar.", default="tar", like="taken")
    shards: int | None = _shards(
        whole(1, MAX_SHARDS), "N", "Exactly N shards for each split.", excludes=("shard_size",), append="ignored")
    shard_size: int | None = _shards(
        parsers.shard_size, "SIZE", "Aim for shards of this size. Default: 256MB.", append="ignored")
    shuffle: bool = _shards(switch, help="Put sample i in shard i mod N.", default=True, append="taken")
    workers: int | None = _job(parsers.workers, "N", "Keep at most N cores busy. Default: all.")
    backend: str | None = _job(parsers.text, "NAME", "A joblib backend, such as dask. Default: loky.")
    address: str | None = _job(
        satisfying(lambda value: isinstance(value, str) and value, "Give a Dask scheduler's, as tcp://HOST:PORT"),
        "URL", "The Dask scheduler, as tcp://HOST:PORT.")
    on_error: str = _job(
        choice(("fail", "skip")), "fail|skip", "For a sample that cannot be decoded. Default: fail.", default="fail")
    allow_truncated: bool = _job(switch, help="Take what decodes from an image that is cut short.", default=False)
    like: str | None = _job(parsers.dataset_path, "DATASET", "Reuse its recipe, constants and class ids.")
    append: bool = _job(switch, help="Add the samples that OUT lacks.", default=False, excludes=("overwrite",))
    overwrite: bool = _job(switch, help="Replace the dataset once the new one is whole.", default=False)
    dry_run: bool = _job(switch, help="Show fields, splits and size. Write nothing.", default=False)
    progress: bool = _job(switch, help="Show no progress.", default=True)
    resume: bool = _job(switch, group="", default=False)
    transform: SampleFunction | None = option(
        satisfying(callable, "Give a function from sample to sample"), store=lambda function: function is not None)

    def _check_combination(self) -> None:
        super()._check_combination()
        if self.address and self.backend not in (None, "dask"):
            raise UsageError(f"--address names a Dask scheduler, and does nothing for --backend {self.backend}.")


@dataclass(frozen=True)
class SourceOptions(OptionSet):
    """Which samples, fields, labels and splits are taken from the source."""

    rows: bool = _samples(
        switch, help="In a folder of arrays, one sample per row.",
        default=False, excludes=("frames",), applies_to="npy, npz and HDF5 files")
    per_file: bool = _samples(
        switch, help="Each HDF5, npy or npz file is one sample.",
        default=False, excludes=("rows", "frames"), applies_to="npy, npz and HDF5 files")
    sidecar: tuple[tuple[str, str], ...] | None = _samples(
        parsers.pairs, "FIELD=.EXT", "A field from the file beside each sample, as in caption=.txt.",
        applies_to="folders and patterns of files")
    frames: bool = option(
        switch, help="Each folder of images is one video.",
        group="Video", default=False, applies_to="folders of frames", in_bench=True)
    annotations: str | None = _samples(
        choice(("coco", "voc", "yolo")), "coco|voc|yolo", "Read the folder's boxes, which are in this format.",
        applies_to="one folder of annotated images", append="taken")
    instances: bool = _samples(
        switch, help="Also store a mask for each box.",
        default=False, applies_to="COCO and YOLO annotations", like="taken")
    root: str | None = _samples(
        parsers.text, "DIR", "Where the files of a table or of annotations are. Default: beside it.", in_bench=True,
        applies_to="tables whose cells name files", store=lambda root: root and redact(root), append="ignored")
    stack: tuple[parsers.Stack, ...] | None = _samples(
        parsers.stacks, "NAME=A..Z[:HxW]", "One array from a table's columns, or from one cell.",
        applies_to="tables", store=parsers.stack_texts)
    attach: tuple[parsers.Attachment, ...] | None = _samples(
        parsers.attachments, "NAME=ARRAY|TABLE", "Add or replace fields: arrays by position, tables by sample name.",
        store=parsers.attachment_texts, append="ignored")
    label: tuple[str, ...] | None = _samples(
        parsers.names, "FIELD[,...]", "The class, or several columns as a vector.", excludes=("one_hot",))
    one_hot: tuple[str, ...] | None = _samples(parsers.names, "A,B,C|A..C", "Columns of which one marks the class.")
    classes: tuple[str, ...] | None = _samples(
        parsers.names, "A,B,C|FILE", "The classes, in the order of their ids.", append="taken")
    fields: tuple[tuple[str, str], ...] | None = _samples(parsers.pairs, "NEW=OLD,...", "Choose and rename fields.")
    only: tuple[str, ...] | None = _samples(
        parsers.sample_names, "LIST.txt", "Only the samples with these names or stems.", append="ignored")
    split: tuple[tuple[str, float], ...] | None = _samples(
        parsers.shares, "train=0.8,val=0.2", "Draw splits, stratified by label.", excludes=("split_by",))
    split_by: str | None = _samples(parsers.text, "COLUMN", "Take each sample's split from a column.")
    group_by: str | None = _samples(
        parsers.text, "COLUMN", "Under --split, keep each group in one split.", needs=("split",),
        refusal="--group-by keeps groups whole under --split. Add --split, such as train=0.8,val=0.2.")
    seed: int = _shards(
        whole(0), "N", "Of the shuffle, --split and --normalize auto. Default: 0.", default=0, append="taken")
    fps: float | None = _video(parsers.rate, "RATE", "Frames to keep per second.")
    num_frames: int | None = _video(
        count, "N", "Keep N evenly spaced frames.", excludes=("fps", "max_frames"),
        refusal="--num-frames fixes the number of frames, so leave out --fps and --max-frames.")
    max_frames: int | None = _video(count, "N", "Keep at most the first N frames.")
    max_sample_bytes: int = _limit(parsers.byte_size, "SIZE", "Bytes in one sample. Default: 4GiB.", default=4 << 30)
    max_fields: int = _limit(count, "N", "Fields in one sample. Default: 10000.", default=10_000)
    max_json_depth: int = _limit(count, "N", "Levels of nesting in JSON. Default: 64.", default=64)

    def spelled_as(self, known: Collection[str]) -> "SourceOptions":
        """These options with each field name spelled as in `known`, where the two differ only in letter case."""
        folded = Counter(name.lower() for name in known)
        spellings = {name.lower(): name for name in known if folded[name.lower()] == 1}

        def spell(name: str) -> str:
            whole = spellings.get(name.lower())
            return whole or "..".join(spellings.get(end.lower(), end) for end in name.split(".."))

        return replace(
            self,
            label=self.label and tuple(map(spell, self.label)),
            one_hot=self.one_hot and tuple(map(spell, self.one_hot)),
            fields=self.fields and tuple((new, spell(old)) for new, old in self.fields),
            split_by=self.split_by and spell(self.split_by),
            group_by=self.group_by and spell(self.group_by),
        )

    def named_fields(self) -> set[str]:
        """The fields that options ask for, by their names in the source."""
        sources = dict(self.fields or ())
        others = (*(self.label or ()), *(self.one_hot or ()), self.split_by, self.group_by)
        return {*sources.values(), *(sources.get(name, name) for name in others if name)}


@dataclass(frozen=True)
class PixelOptions(OptionSet):
    """What is done to images, and to the masks and points that go with them."""

    resize: int | tuple[int, ...] | None = _geometry(
        parsers.side_or_size, help="Scale the short side to S, or to an exact size.", in_bench=True)
    crop: tuple[int, ...] | None = _geometry(parsers.size, help="Keep the centre, after --resize.", in_bench=True)
    pad: tuple[int, ...] | None = _geometry(
        parsers.size, help="Fit inside this size and pad the rest.", excludes=("resize", "crop"),
        refusal="--pad already scales each image to fit its size, so it excludes {}. Choose one.")
    fill: tuple[float, ...] | None = _pixels(
        parsers.pixel_value, "V[,V,V]", "The padding of images. Default: 0.", needs=("pad", "crop"), for_role="image")
    mask_fill: int | None = _pixels(
        parsers.mask_id, "ID", "The padding of masks. Default: 0.", needs=("pad", "crop"), for_role="mask")
    interpolation: str | None = _pixels(
        choice(INTERPOLATIONS), "NAME", "bilinear (the default), bicubic or lanczos, all antialiased; or nearest.",
        needs=("resize", "pad", "spacing"))
    orient: str | None = _pixels(
        parsers.orientation, "RAS", "Turn NIfTI scans so that their axes point these ways.")
    spacing: tuple[float, ...] | None = _pixels(
        parsers.spacing, "MM|MMxMMxMM", "Resample NIfTI scans to voxels of this size, after --orient.")
    normalize: str | MeanAndStd | None = _pixels(
        parsers.normalization, "imagenet|auto|MEAN:STD", "Such as 0.5:0.25, or 0.5,0.4,0.4:0.2,0.2,0.3 by channel.",
        like="fixed", for_role="image", in_bench=True)
    window: tuple[float, float] | None = _pixels(
        parsers.window, "LO:HI", "Clip to this range and scale it to 0..1.", like="fixed", for_role="image")
    dtype: str | None = _pixels(
        parsers.dtype, "TYPE",
        "The stored type. Default: the source's, or float16 once normalised. With uint8 the Loader normalises.",
        like="fixed", for_role="image", in_bench=True)
    encode: str = _pixels(
        parsers.word, "raw|jpeg|png|original", "How images are stored. Default: raw.",
        default="raw", like="fixed", in_bench=True)
    quality: int | None = _pixels(
        whole(1, 100), "Q", "Of --encode jpeg, 1 to 100. Default: 90.", for_role="image", rewrites=("image",))
    tile: int | None = _pixels(whole(1, 2**16), "N", "Store tiles of side N, which make patches cheap.")
    compress: str | None = _shards(
        parsers.compression, "zstd[:LEVEL]|none", "Compress raw arrays and masks without loss. Default level: 3.",
        like="taken", in_bench=True)
    color: str | None = _pixels(
        choice(COLORS), "rgb|gray|keep", "Default: rgb for 8-bit images and video, else keep.",
        like="fixed", for_role="image")
    image: tuple[str, ...] = _role("Resize and normalise this field.")
    mask: tuple[str, ...] = _role("Give it the image's geometry and keep its ids.")
    points: tuple[str, ...] = _roles(
        parsers.point_fields, "FIELD[:relative]", "Move its x, y pairs with the image.", default=())
    boxes: tuple[str, ...] = _roles(
        parsers.box_fields, "FIELD[:xyxy|xywh|cxcywh][:relative]",
        "Move, clip and drop its boxes with the image. Default form: xyxy in pixels.", default=())
    per_box: tuple[str, ...] = _role("It has one row for each box, which is dropped with that box.")
    instance_masks: tuple[str, ...] = _role("It has one (H, W) mask for each box.")
    keypoints: tuple[str, ...] = _roles(
        parsers.point_fields, "FIELD[:relative]", "It has x, y, visibility triples for each box.", default=())
    axes: str | None = _roles(parsers.axes, "AXES", "The axes of the source's images, such as chw.")
    mask_map: tuple[tuple[int, int], ...] = _roles(
        parsers.id_pairs, "OLD=NEW,...", "Change mask ids, such as 255=1.",
        default=(), for_role="mask", rewrites=("mask",))
    max_pixels: int = _limit(
        count, "N", "Pixels in one image. Default: 250000000.", default=MAX_PIXELS, like="taken", append="fixed")
    full_decode: bool = _pixels(
        switch, help="Never decode a large JPEG at a reduced size.", default=False, implies_images=False)

    @property
    def level(self) -> int | None:
        """The level of `--compress`, if it names one."""
        level = (self.compress or "").partition(":")[2]
        return int(level) if level else None

    @property
    def normalizes(self) -> bool:
        return self.normalize is not None or self.window is not None

    def given(self, names: Iterable[str] | None = None) -> list[str]:
        """The flags of those of these options that are set; by default, of all that imply images."""
        return super().given(option_names(lambda each: each.implies_images) if names is None else names)
# fmt: on


OPTIONS = JobOptions.declared() | PixelOptions.declared() | SourceOptions.declared()
"""Every option, by name."""


def option_names(test: Callable[[Option], object]) -> list[str]:
    """The names of the options whose facts pass a test."""
    return [name for name, each in OPTIONS.items() if test(each)]


@dataclass(frozen=True)
class Options:
    """All the options of one conversion."""

    job: JobOptions
    source: SourceOptions
    pixels: PixelOptions

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """Check the given values, but for `format` and `encode`: `write.request.parse_options` checks those."""

        def part(kind: type[OptionSet]) -> Any:
            return kind.parse(**{name: given.get(name) for name in kind.declared()})

        return cls(part(JobOptions), part(SourceOptions), part(PixelOptions))

    def to_json(self) -> dict[str, Any]:
        return self.job.to_json() | self.source.to_json() | self.pixels.to_json()


def given_options(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that have a value, after refusing unknown ones. `no_shuffle=True` gives `shuffle=False`."""
    known = sorted({*OPTIONS, *(each.keyword for each in OPTIONS.values())})
    for name in raw:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(known)}."
            raise UsageError(f"convert has no option {name!r}. {hint}")
    given = {name: value for name, value in raw.items() if value is not None}
    for name, each in OPTIONS.items():
        if each.keyword != name and given.pop(each.keyword, False):
            given[name] = False
    return given


def with_like(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The given options, completed with those that `--like` takes from a dataset's stored ones."""
    replaced = {OPTIONS[name].part_of for name in given} - {""}
    return _completed(given, stored, lambda each: each.like != "ignored" and each.part_of not in replaced)


def with_appended(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The given options, completed with those that `--append` takes. A transform cannot be taken from JSON."""
    return _completed(given, stored, lambda each: each.append != "ignored" and each.group)


def _completed(given: Mapping[str, Any], stored: Mapping[str, Any], test: Callable[[Option], object]) -> dict[str, Any]:
    if unknown := sorted(stored.keys() - OPTIONS.keys()):
        raise UsageError(f"The dataset was written with {_declared(unknown[0]).flag}, which needs a later shardkit.")
    return {**{name: stored.get(name) for name in option_names(test)}, **given}


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str] = ()) -> list[str]:
    """A phrase for each of these options, by default all, that differs between two sets of stored options."""
    return [
        f"{_declared(name).flag} was {_show(name, before.get(name))} and is now {_show(name, now.get(name))}"
        for name in names or {**now, **before}
        if before.get(name) != now.get(name)
    ]


def _declared(name: str) -> Option:
    """The option of this name, or a stand-in for one that only a later shardkit knows."""
    return OPTIONS.get(name) or Option(parsers.text, name=name, group="Unknown")


def _show(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value in (None, []) else shortened(_declared(name).as_text(value))
