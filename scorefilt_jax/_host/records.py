"""Results as pytrees, though some of their fields are pandas objects and some are not numbers."""

import dataclasses
from typing import Any, TypeVar

import equinox as eqx
import jax

from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._host.inputs import as_rows
from scorefilt_jax._host.labels import Labels, is_pandas

Record = TypeVar("Record")


def aside(**options: Any) -> Any:
    """Declare a field that is part of the tree's structure."""
    return dataclasses.field(metadata={"aside": True}, **options)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class _Table:
    """A pandas object while it is a node of a tree, whose one leaf is its values."""

    table: Any

    def tree_flatten(self) -> tuple[tuple[Any], Labels]:
        values = self.table.to_numpy()
        return (as_rows(self.table) if values.dtype == object else values,), Labels.of(self.table)

    @classmethod
    def tree_unflatten(cls, labels: Labels, leaves: tuple[Any]) -> Any:
        """The labels come back if the values are concrete, and still have their rows."""
        (values,) = leaves
        is_concrete = eqx.is_array(values) and not is_traced(values)
        return labels.attach(values, like_data=True) if is_concrete else values


@dataclasses.dataclass(frozen=True)
class _Aside:
    fields: dict[str, Any]

    def __hash__(self) -> int:
        return hash(tuple(self.fields))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Aside) and bool(eqx.tree_equal(self.fields, other.fields))


def pytree(kind: type[Record]) -> type[Record]:
    """Register a dataclass."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    held = [field.name for field in fields if "aside" in field.metadata]
    names = [field.name for field in fields if field.name not in held]

    def flatten(record: Record) -> tuple[list[tuple[Any, Any]], _Aside]:
        children = [(jax.tree_util.GetAttrKey(n), _with_tables(getattr(record, n))) for n in names]
        return children, _Aside({name: getattr(record, name) for name in held})

    def unflatten(structure: _Aside, children: Any) -> Record:
        return kind(**dict(zip(names, children, strict=True)), **structure.fields)

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)
    return kind


def _with_tables(value: Any) -> Any:
    if type(value) is dict:
        return {name: _with_tables(part) for name, part in value.items()}
    if type(value) is list:
        return [_with_tables(part) for part in value]
    return _Table(value) if is_pandas(value) else value
