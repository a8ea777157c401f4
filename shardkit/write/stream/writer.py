"""`shardkit.Writer`: writes samples as a program makes them."""

import logging
import os
import threading
import weakref
from collections.abc import Collection, Iterable, Mapping
from types import TracebackType
from typing import Any, Self

from shardkit.errors import BadSampleError, DataError, UsageError
from shardkit.options import SourceOptions, given_options
from shardkit.sources.python import own_classes
from shardkit.write.report import Result, show_progress
from shardkit.write.request import STREAM, Request
from shardkit.write.stream.encoding import THREAD_NAME
from shardkit.write.stream.intake import Intake
from shardkit.write.stream.items import Item
from shardkit.write.stream.session import Session
from shardkit.write.tasks import Skip

_SOURCE_OPTIONS = {"classes", "fields", "label", "seed", "max_sample_bytes", "max_fields", "max_json_depth"}
_IN_THIS_PROCESS = "it is encoded on threads of this process. For several hosts, have each write a part"
_NO_SPLITS = "splits are drawn from a whole source. Give each split a Writer of its own, or convert the result"
_REFUSALS = {
    **dict.fromkeys(("backend", "address"), _IN_THIS_PROCESS),
    **dict.fromkeys(("split", "split_by", "group_by"), _NO_SPLITS),
    "shuffle": "it is stored in the order in which it comes. The Loader shuffles",
    "dry_run": "it can be read only once. Try a list of its first samples",
    "resume": "it cannot be wound back to where it stopped. Write it in several calls, with append=True",
}
_FOR_OTHER_SOURCES = "the option reads files or tables. Give each sample as it is to be stored"


class Writer:
    """Writes a dataset at `out` from samples that are added one by one, and commits it when the block ends well.

    The options are those of `convert`, less those that need a whole source. `varying` names the fields whose shape may
    differ from one sample to the next. Without it, the first samples show which those are.
    """

    def __init__(self, out: str | os.PathLike[str], *, varying: Collection[str] | None = None, **options: Any) -> None:
        given = _checked(options)
        request = Request.build(STREAM, out, given)
        if "label" in given and len(request.options.source.label or ()) > 1:
            raise UsageError(
                "label= takes one field of a stream. For a vector, give each sample an array as its label."
            )
        self.result: Result | None = None
        """What `close` returned."""
        self._where, self._skips = request.out.store.locate(), request.settings.skip
        self._intake = Intake(request)
        classes = request.options.source.classes if "classes" in given else None
        self._session = Session(request, classes, [varying] if isinstance(varying, str) else varying)
        self._lock, self._process = threading.RLock(), os.getpid()
        self._count, self._has_names = 0, False
        self._failure: BaseException | None = None
        self._unclosed = weakref.finalize(self, _abandon, self._session, self._where, self._process)
        if given.get("progress"):
            writer = weakref.ref(self)
            self._session.stack.enter_context(show_progress("Writing", None, lambda: getattr(writer(), "_count", 0)))

    def add(self, sample: Any, name: str | None = None) -> None:
        """Add a dict of fields, or an (image, label) pair. Its values are copied, so the caller may reuse them.

        A sample that does not fit raises, and is listed as skipped if the caller goes on. An error that comes from
        behind, such as an earlier sample's or a full disk's, ends the Writer.
        """
        self._refuse_other_process()
        with self._lock:
            self._refuse_if_ended()
            try:
                refusal = self._add(sample, name)
            except BaseException as error:
                self._end(error)
                raise
        if refusal is not None and not (self._skips and isinstance(refusal, BadSampleError)):
            raise refusal

    def close(self) -> Result:
        """Write what is still queued, and commit."""
        self._refuse_other_process()
        with self._lock:
            if self.result is None:
                self._refuse_if_ended()
                try:
                    self.result = self._session.commit(self._has_names)
                except BaseException as error:
                    self._end(error)
                    raise
                self._end(None)
            return self.result

    def abort(self) -> None:
        """Leave OUT as it was. After `close`, this does nothing."""
        self._end(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            self._end(error)
        elif self._unclosed.alive or self._failure:
            self.close()

    def _add(self, sample: Any, name: str | None) -> Exception | None:
        """Returns why the sample is refused, if it is. What this raises cannot be recovered from."""
        number, session = self._count, self._session
        row, self._count = session.first_row + number, number + 1
        origin = f"sample {number}" if name is None else f"sample {number} ({name})"
        self._has_names |= name is not None
        item = Item(number, row, str(row if name is None else name), origin, {}, 0)
        try:
            item = self._intake.take(sample, item, session.room())
            if not session.admit(item):
                return None
        except Exception as error:
            session.omissions.add(row, item.name, Skip.of(error, origin))
            return error
        session.put(item)
        return None

    def _end(self, failure: BaseException | None) -> None:
        if os.getpid() == self._process:
            with self._lock:
                if self._unclosed.detach():
                    self._failure = failure
                    self._session.stack.close()

    def _refuse_if_ended(self) -> None:
        if self._failure is not None:
            raise DataError(
                f"{self._where}: nothing is written, because the Writer has failed: "
                f"{str(self._failure) or type(self._failure).__name__}"
            ) from self._failure
        if not self._unclosed.alive:
            raise UsageError(f"{self._where}: the Writer is closed. To add more, open another with append=True.")

    def _refuse_other_process(self) -> None:
        if os.getpid() != self._process:
            raise UsageError(
                f"{self._where}: the Writer belongs to another process. Have each write a part of its own."
            )


def write_all(samples: Iterable[Any], out: str | os.PathLike[str], options: Mapping[str, Any]) -> Result:
    """`convert`, for a source that can only be gone through."""
    if _gives_batches(samples):
        raise UsageError(
            f"The source, a {type(samples).__name__}, gives batches and not samples. Give its dataset or, to keep the "
            "workers of a DataLoader, make that with batch_size=None."
        )
    defaults: dict[str, Any] = {"progress": True, "classes": None if options.get("label") else own_classes(samples)}
    with Writer(out, **defaults | dict(options)) as writer:
        for sample in samples:
            if isinstance(sample, str | os.PathLike):
                raise UsageError(f"The source gives paths, such as {sample}, and not samples. Make a list of them.")
            writer.add(sample)
    return writer.close()


def _gives_batches(samples: Any) -> bool:
    """Whether it is torch's DataLoader with batches, or shardkit's Loader."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(samples).__mro__}
    return ("shardkit", "Loader") in kinds or (("torch", "DataLoader") in kinds and samples.batch_sampler is not None)


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that have a value, unless one of them cannot apply to a stream."""
    given = given_options(options)
    for name, value in given.items():
        is_foreign = name in SourceOptions.declared() and name not in _SOURCE_OPTIONS
        if value is not False and (is_foreign or name in _REFUSALS):
            raise UsageError(f"{name}= cannot apply to a stream: {_REFUSALS.get(name, _FOR_OTHER_SOURCES)}.")
    return given


def _abandon(session: Session, where: str, process: int) -> None:
    if os.getpid() != process:
        return
    logging.getLogger("shardkit").warning(
        "%s: a Writer was never closed, so nothing is written. Use it in a with block, or call close().", where
    )
    if threading.current_thread().name.startswith(THREAD_NAME):  # The collector may run in a thread that must end.
        threading.Thread(target=session.stack.close).start()
    else:
        session.stack.close()
