"""The environment that a rehearsal plays in place of the user's agent.

Random weights would never call a tool, but this gives every episode a second turn all the same.
"""


class Dialogue:
    def reset(self) -> None:
        self._answers = ["Again."]

    def get_user_message(self, reply: str) -> str | None:
        return self._answers.pop() if self._answers else None
