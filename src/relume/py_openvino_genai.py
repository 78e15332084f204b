"""Where openvino_genai keeps the classes that it does not export. In Relume they are all at the top level too."""

from relume import *  # noqa: F403


def __getattr__(name: str) -> object:
    import sys

    from relume.missing_names import missing_name

    raise missing_name(__name__, name, sys._getframe(1))
