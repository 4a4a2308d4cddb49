"""Convert Dask collections to one unoptimized task graph, and results back to collections."""

import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dask.base import get_collection_names, replace_name_in_key
from dask.core import flatten
from dask.delayed import Delayed
from dask.task_spec import Alias, Task, TaskRef
from dask.utils import key_split


class TaskGraph:
    """The merged graph of `collections`, with output tasks named after `description`.

    Dask's optimization is skipped, because it takes longer than many of these tasks.

    Attributes
    ----------
    tasks
        The graph, in the form that Dask's schedulers take.
    keys
        The output keys of all the collections, in order.
    ranks
        For each key of `tasks`, the index of the first collection that needs it.
    """

    def __init__(self, collections: Sequence[Any], description: str | None) -> None:
        # A dask.dataframe has no fixed keys until its expression is optimized.
        self.collections = [c.optimize() if _is_expression(c) else c for c in collections]
        self.tasks: dict[Any, Any] = {}
        self.ranks: dict[Any, int] = {}
        for rank, collection in reversed(list(enumerate(self.collections))):
            graph = _materialize_graph(collection)
            self.tasks |= graph
            self.ranks |= dict.fromkeys(graph, rank)
        prefix = "-".join(re.findall("[a-z]+", (description or "").lower()))
        self.renames = [_create_names(collection, prefix) for collection in self.collections]
        self.keys = [
            self._rename_task(key, rename)
            for collection, rename in zip(self.collections, self.renames, strict=True)
            for key in flatten(collection.__dask_keys__())
        ]

    def _rename_task(self, key: Any, rename: dict[str, str]) -> Any:
        new_key = replace_name_in_key(key, rename)
        self.ranks[new_key] = self.ranks[key]
        if new_key == key:
            return key
        if isinstance(task := self.tasks[key], Task):
            self.tasks[new_key] = task.substitute({}, key=new_key)
            self.tasks[key] = Alias(key, new_key)
        else:
            self.tasks[new_key] = Alias(new_key, key)
        return new_key

    def finalize_results(self, results: Iterator[Any]) -> Iterator[Any]:
        """Yield the value of each collection, given one of `results` for each of `keys`."""

        def nest_results(keys: Any) -> Any:
            return [nest_results(key) for key in keys] if isinstance(keys, list) else next(results)

        for collection in self.collections:
            finalize, arguments = collection.__dask_postcompute__()
            yield finalize(nest_results(collection.__dask_keys__()), *arguments)

    def rebuild_collections(self, nodes: Iterator[Any]) -> Iterator[Any]:
        """Yield each collection backed by `nodes`: a future or data node for each of `keys`."""
        for collection, rename in zip(self.collections, self.renames, strict=True):
            rebuild, arguments = collection.__dask_postpersist__()
            old_keys = flatten(collection.__dask_keys__())
            graph = {replace_name_in_key(key, rename): next(nodes) for key in old_keys}
            yield rebuild(graph, *arguments, **({"rename": rename} if rename else {}))


def map_result(task: Delayed, function: Callable[..., Any], *arguments: Any) -> Delayed:
    """Return `function(task, *arguments)` as one task, so that both run on the same worker."""
    graph = _materialize_graph(task)
    inner_task = graph.pop(task.key) if isinstance(graph[task.key], Task) else TaskRef(task.key)
    key = f"{key_split(task.key)}-{uuid.uuid4().hex}"
    return Delayed(key, graph | {key: Task(key, function, inner_task, *arguments)})


def _materialize_graph(collection: Any) -> dict[Any, Any]:
    graph = collection.__dask_graph__()
    if isinstance(collection, Delayed) and hasattr(graph, "cull"):
        graph = graph.cull([collection.key])
    return dict(graph)


def _create_names(collection: Any, prefix: str) -> dict[str, str]:
    """Map each name of `collection` to a unique one that starts with `prefix`, if there is one."""
    names = [] if _is_expression(collection) else get_collection_names(collection)
    return {name: f"{prefix or key_split(name)}-{uuid.uuid4().hex}" for name in names}


def _is_expression(collection: Any) -> bool:
    return hasattr(type(collection), "expr")  # a Delayed instance has every attribute
