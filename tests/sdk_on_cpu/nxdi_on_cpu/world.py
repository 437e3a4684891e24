"""``torch.distributed`` while a graph is built or run."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist


class _Group(dist.ProcessGroup):
    def __init__(self, ranks: Any, pg_options: dict[str, Any]) -> None:
        self._mesh = pg_options["xla_pg_options"]["mesh"]
        super().__init__(0, len(self._mesh[0]))  # type: ignore[call-arg]

    def __deepcopy__(self, _: Any) -> _Group:
        return self


class World:
    """``torch.distributed`` as a graph sees it: traced once, as rank 0, for all ranks."""

    new_group = _Group

    def __init__(self, size: int) -> None:
        self.is_initialized = lambda: True
        self.get_rank = lambda group=None: 0
        self.get_backend = lambda group=None: "xla"
        self.get_world_size = lambda group=None: size if group is None else group.size()

    def __getattr__(self, attr: str) -> Any:
        return getattr(dist, attr)
