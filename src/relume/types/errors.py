"""Every error that Relume raises on purpose. A message is one line: the cause, then the next step."""


class RelumeError(RuntimeError):
    """The base of all of Relume's errors."""


class ModelError(RelumeError):
    """A model cannot be found, read or run."""


class ConfigError(RelumeError):
    """An option is unknown, unsupported or out of range."""


class StructureError(ConfigError):
    """A schema, regular expression or grammar does not compile."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(kind, cause)
        self.kind, self.cause = kind, cause

    def __str__(self) -> str:
        return f"the {self.kind} cannot be used: {self.cause}"


class InputError(RelumeError):
    """A prompt, chat or picture cannot be used."""


class ContextLengthError(InputError):
    """A text is too long for the context, as its beginning alone has shown."""


class BusyError(RelumeError):
    """A request is sound, but others have taken what it needs. It may be tried again."""
