"""How an option is declared: the facts that it carries, and the dataclass that parses and stores a set of options."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, Literal, Self

from shardkit.errors import UsageError
from shardkit.options.parsers import Parser, RefusalError, switch

# Format v1 stores these whatever their values. Never add to them: any other option is stored only when it is set, so
# a conversion that does not use it writes the same manifest and plan as before the option existed.
_ALWAYS_STORED = {
    *("format", "shards", "shard_size", "shuffle", "transform", "rows", "frames", "root", "label", "one_hot"),
    *("classes", "fields", "only", "split", "split_by", "group_by", "seed", "fps", "num_frames", "max_frames"),
    *("max_sample_bytes", "max_fields", "max_json_depth", "resize", "crop", "pad", "fill", "mask_fill"),
    *("interpolation", "normalize", "window", "dtype", "encode", "quality", "tile", "color", "image", "mask"),
    *("points", "axes", "mask_map", "max_pixels", "full_decode"),
}


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Option:
    """All that is known of one option of `convert`."""

    parser: Parser
    metavar: str = ""
    help: str = ""
    group: str = ""
    """Its heading in `--help`. An option with none has no flag, and is for Python alone."""
    name: str = ""
    default: Any = None
    in_bench: bool = False
    """Whether `shardkit bench` takes it too."""

    needs: tuple[str, ...] = ()
    """Options of which one must be set with it."""
    excludes: tuple[str, ...] = ()
    refusal: str = ""
    """Replaces the usual message for `needs` or `excludes`. `{}` stands for the other flags."""
    part_of: str = ""
    """Options that share this name describe one thing together, so `--like` takes all of them or none."""

    store: Callable[[Any], Any] | None = _as_lists
    """Gives the JSON kept in manifests and plans. None for an option that has no effect on what is written."""
    like: Literal["ignored", "taken", "fixed"] = "ignored"
    """What `--like` does with its dataset's value: nothing, take it as the default, or take it and refuse another."""
    append: Literal["ignored", "taken", "fixed"] = "fixed"
    """The same for `--append`, with the value in the dataset that is added to."""

    applies_to: str = ""
    """If only some sources take it, their description for the message that refuses it on the others."""
    implies_images: bool = False
    """Whether setting it says that the source has images, so that a plain array is taken for one."""
    for_role: str = ""
    """The role that some field must have for it to do anything."""
    rewrites: tuple[str, ...] = ()
    """The roles whose stored bytes it changes, so that they cannot be copied from other shards."""

    @property
    def keyword(self) -> str:
        """Its flag as a Python name. A switch that is on by default has a flag that turns it off: `no_shuffle`."""
        return f"no_{self.name}" if self.default is True else self.name

    @property
    def typed_flag(self) -> str:
        """Its flag on the command line, such as `--no-shuffle`."""
        return "--" + self.keyword.replace("_", "-")

    @property
    def flag(self) -> str:
        """Its name in messages."""
        return f"--{self.name.replace('_', '-')}" if self.group else f"{self.name}="

    def parse(self, value: Any) -> Any:
        try:
            return self.parser.convert(value)
        except RefusalError as refusal:
            raise UsageError(f"{self.flag} {refusal}") from None
        except (TypeError, ValueError, ArithmeticError):
            subject = f"{self.flag} is a switch, so {self.name}=" if self.parser is switch and self.group else self.flag
            raise UsageError(f"{subject} cannot be {value!r}. {self.parser.advice}.") from None

    def as_text(self, stored: Any, depth: int = 0) -> str:
        """A stored or parsed value as it would be typed after the flag."""
        if not isinstance(stored, list | tuple):
            return str(stored)
        separator = self.parser.separators[depth : depth + 1] or ","
        return separator.join(self.as_text(item, depth + 1) for item in stored)


def option(parser: Parser, metavar: str = "", help: str = "", **facts: Any) -> Any:
    """Declare a field of an `OptionSet`. `facts` are the other fields of `Option`."""
    declared = Option(parser, metavar, help, **facts)
    return field(default=declared.default, metadata={"option": declared})


@dataclass(frozen=True)
class OptionSet:
    """Checked values of some options. Every field is declared with `option`."""

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option]:
        return {each.name: replace(each.metadata["option"], name=each.name) for each in fields(cls)}

    @classmethod
    def parse(cls, **raw: Any) -> Self:
        """Options from command-line text, Python values or stored JSON. None stands for the default."""
        options = cls(**{name: cls.declared()[name].parse(value) for name, value in raw.items() if value is not None})
        options._check_combination()
        return options

    def to_json(self) -> dict[str, Any]:
        """The options that decide what is written, as manifests and plans keep them."""
        return {
            name: option.store(getattr(self, name))
            for name, option in self.declared().items()
            if option.store and (name in _ALWAYS_STORED or self.given([name]))
        }

    def given(self, names: Iterable[str]) -> list[str]:
        """The flags of those of these options that are not at their defaults."""
        declared = self.declared()
        return [declared[name].flag for name in names if getattr(self, name) != declared[name].default]

    def _check_combination(self) -> None:
        declared = self.declared()
        for option in (option for name, option in declared.items() if self.given([name])):
            if option.needs and not self.given(option.needs):
                message = option.refusal or f"{option.flag} does nothing without {{}}. Add it."
                raise UsageError(message.format(" or ".join(declared[name].flag for name in option.needs)))
            if others := self.given(option.excludes):
                message = option.refusal or f"{option.flag} and {{}} cannot be used together. Choose one."
                raise UsageError(message.format(others[0]))
