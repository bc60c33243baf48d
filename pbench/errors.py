"""The error that users see as a message and not as a traceback."""


class Refusal(Exception):
    """Says that what was asked cannot start. The message names the cause and the remedy; the CLI exits with 2."""

    def __init__(self, message: str, *, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting  # the one to change, which a form marks
