"""Where openvino_genai keeps the classes that it does not export. In Relume they are all at the top level too."""

from relume import *  # noqa: F403
