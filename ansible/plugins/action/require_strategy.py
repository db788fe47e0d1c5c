"""Refuses a play in which the host that has the slot would wait for those that wait for it."""

from __future__ import annotations

from typing import Any

from ansible.plugins.action import ActionBase

REFUSAL = (
    "noderoll lets only a few hosts out at once, and this play would wait for them all. "
    "Give it `strategy: host_pinned` or `serial: 1`."
)


class ActionModule(ActionBase):
    _requires_connection = False

    def run(self, tmp: str | None = None, task_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        # No variable tells the strategy, and a task's own parent may be an include.
        block: Any = self._task
        while not hasattr(block, "_play"):
            block = block._parent
        # Under `free`, the hosts that wait can take up every fork.
        is_pinned = block._play.strategy.endswith("host_pinned")
        is_alone = len((task_vars or {})["ansible_play_batch"]) == 1
        return {"changed": False} if is_pinned or is_alone else {"failed": True, "msg": REFUSAL}
