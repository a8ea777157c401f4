"""The words in a name that stand for a split, such as `train` in `seg_train` or `val` in `val2017`."""

import re
from collections.abc import Iterable

from shardkit.sources.files import base_name, stem

SPLIT_NAMES = ("train", "val", "valid", "validation", "test")
_HUMP = r"(?<=[a-z])(?=[A-Z])"  # As in TrainImages.
SPLIT_WORD = re.compile(
    rf"(?:(?<![a-zA-Z])|{_HUMP})"
    r"(?i:(train)(?:ing|val)?|(val)(?:id(?:ation)?)?|(test)(?:ing)?|(dev|eval))"
    rf"(?:{_HUMP}|(?i:(?=(?:set|data|images)?(?![a-z]))))"
)


def is_split_name(name: str) -> bool:
    return name.lower() in SPLIT_NAMES


def is_split_word(name: str) -> bool:
    """Whether this is a split's name or a longer form of one, such as "training", which makes no split by itself."""
    return is_split_name(name.lower().removesuffix("ing"))


def split_in_file_name(name: str) -> str | None:
    """The split that a file such as train.h5 or test-00001-of-00004.parquet is named after."""
    word = re.sub(r"-\d+-of-\d+(-\w+)?$", "", stem(base_name(name)))
    return word if is_split_name(word) else None


def nested(outer: str, inner: str) -> str:
    """The name of a split that lies in another, as a group does in a file. Either may be ""."""
    return "-".join(filter(None, (outer, inner)))


def purpose(name: str) -> str:
    """One of "train", "val", "test", "dev" and "eval" if the name has a word for that split, and else ""."""
    match = SPLIT_WORD.search(name)
    return match[match.lastindex or 0].lower() if match else ""


def beside_split_word(name: str) -> str:
    """What else the name says, apart from numbers and marks: `seg` for `seg_train`, nothing for `test1`."""
    return re.sub(r"[\W\d_]+|(?:set|data)$", "", SPLIT_WORD.sub("", name).lower())


def have_several_purposes(names: Iterable[str]) -> bool:
    return len(set(map(purpose, names)) - {""}) > 1
