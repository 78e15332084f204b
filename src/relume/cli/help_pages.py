"""What `--help` shows beside the commands' own words: examples, and plain names for the options' values."""

from typing import Any

from typer.core import TyperArgument, TyperOption

_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUESTION = f'relume generate {_SMALL} "Why is the sky blue?"'
# A line of over 78 characters would be broken on a narrow terminal, and could no longer be pasted.
_EXAMPLES = {
    "relume": [_QUESTION, f"relume chat {_SMALL}"],
    "generate": [_QUESTION, f'relume generate {_SMALL} "Sum up." --file a.txt'],
    "chat": [f"relume chat {_SMALL}"],
    "batch": [f"relume batch {_SMALL} prompts.txt -o out.jsonl"],
    "embed": ['relume embed sentence-transformers/all-MiniLM-L6-v2 "One text" "Another"'],
    "serve": [f"relume serve {_SMALL}"],
    "info": [f"relume info {_SMALL}"],
    "bench": [f"relume bench {_SMALL} --clients 8"],
    "perplexity": [f"relume perplexity {_SMALL} book.txt"],
}
# In place of Typer's Python types.
_VALUES = dict.fromkeys(("str", "list[str]"), "TEXT") | {"path": "PATH"}
_VALUES |= dict.fromkeys(("int", "int range"), "N") | dict.fromkeys(("float", "float range"), "X")


def finish_help(command: Any, name: str = "relume") -> None:
    """Of a command as Typer has built it, and of all below it."""
    if name in _EXAMPLES:
        command.epilog = "\n".join(["Try it with a small model, which is downloaded once:", *_EXAMPLES[name]])
    context = command.context_class(command, help_option_names=["-h", "--help"])
    for parameter in command.get_params(context):
        if isinstance(parameter, TyperArgument):  # its name says enough, and Typer has no setting to hide its type
            parameter.display_type_rich = lambda ctx: None  # type: ignore[method-assign]
        elif isinstance(parameter, TyperOption) and parameter.metavar is None:
            kind = parameter.display_type(context).strip("<>")
            parameter.metavar = "" if parameter.is_flag else _VALUES.get(kind, kind)
    for inner_name, inner in getattr(command, "commands", {}).items():
        finish_help(inner, inner_name)
