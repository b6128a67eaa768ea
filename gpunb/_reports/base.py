"""What all reports share: ``to_dict()``, and showing themselves as text or HTML."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar, overload

_Row = TypeVar("_Row")


class Record:
    """Base of the frozen dataclasses that reports are made of."""

    def to_dict(self) -> dict[str, Any]:
        """The public fields as plain dicts, lists, strings and numbers."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {f.name: _plain(getattr(self, f.name)) for f in fields if not f.name.startswith("_")}


def _plain(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value


class Report(Record):
    """A result that shows itself. Declare subclasses with ``@dataclass(frozen=True, repr=False)``."""

    #: ``"module:function"`` under ``gpunb._views``. The function turns the report into a list of parts.
    _view: ClassVar[str]

    def __repr__(self) -> str:
        from gpunb._views import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from gpunb._views import as_html

        return as_html(self)


class RowsReport(Report, Sequence[_Row], Generic[_Row]):
    """A report that is also the sequence of its ``rows``."""

    rows: tuple[_Row, ...]

    @overload
    def __getitem__(self, index: int) -> _Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[_Row]: ...
    def __getitem__(self, index: int | slice) -> _Row | Sequence[_Row]:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[_Row]:
        return iter(self.rows)
