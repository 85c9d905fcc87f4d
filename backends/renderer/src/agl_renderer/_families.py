"""How each family of models writes its tool calls and its thinking.

Families that write a call as one JSON object need no entry: see `_json_calls`.
"""

import dataclasses
import logging
from dataclasses import dataclass

from agl import UsageError
from agl.plugin import load_plugin, plugin_names


@dataclass(frozen=True)
class ChatFormat:
    """One family's syntax. It is used for a model whose chat template writes what it reads.

    When a reply is read, any white space in these patterns may be missing or longer.
    """

    call: str
    """One call, with `{name}`, `{arguments}` and perhaps `{id}` in their places."""
    argument: str | None = None
    """One argument, with `{key}` and `{value}`. Without it, the arguments are a JSON object."""
    quote: str | None = None
    """The token that quotes a string, in a family whose keys are unquoted."""
    around_calls: tuple[str, str] = ("", "")
    """Before the first call, and after the last."""
    head: str | None = None
    """If what precedes `{arguments}` varies: a regular expression with the group `name`."""
    thinking: tuple[str, str] = ("<think>", "</think>")
    answer: str = ""
    """The header of the text that is meant for the user."""
    markup: str | None = None
    """A regular expression for other markup, which is removed from the content."""
    end_tokens: tuple[str, ...] = ()
    """The token after a plain reply, and the one after a call."""

    def __post_init__(self) -> None:
        if not (0 < self.call.find("{name}") < self.call.find("{arguments}")):
            raise ValueError("`call` needs an opening mark, then {name}, then {arguments}")


_GLM = ChatFormat(
    call="<tool_call>{name}\n{arguments}</tool_call>",
    argument="<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
    end_tokens=("<|user|>", "<|observation|>"),
)
_MISTRAL = ChatFormat(
    call="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}",
    head=r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[{]+)(?:\[CALL_ID\](?P<id>\w+))?(?:\[ARGS\])?",
    thinking=("[THINK]", "[/THINK]"),
)
# Each repeat is bounded or possessive, so that matching takes linear time.
_CHANNEL = r"<\|channel\|>\w{1,32}"
_CONTENT_TYPE = r"\s*+(?:<\|constrain\|>)?\w{0,32}+"

_BUILT_IN = {
    "qwen-xml": ChatFormat(
        call="<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
        argument="<parameter={key}>\n{value}\n</parameter>\n",
    ),
    "glm-4.5": _GLM,
    "glm-4.7": dataclasses.replace(
        _GLM,
        call="<tool_call>{name}{arguments}</tool_call>",
        argument="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
    ),
    "gemma-4": ChatFormat(
        call="<|tool_call>call:{name}{arguments}<tool_call|>",
        quote='<|"|>',
        thinking=("<|channel>thought\n", "<channel|>"),
        end_tokens=("<turn|>", "<|tool_response>"),
    ),
    "mistral-v11": _MISTRAL,
    "mistral-v13": dataclasses.replace(_MISTRAL, call="[TOOL_CALLS]{name}[ARGS]{arguments}"),
    "gpt-oss": ChatFormat(
        call=" to=functions.{name}<|channel|>commentary json<|message|>{arguments}",
        # The template names the tool before the channel, and the model names it after.
        head=rf"(?:{_CHANNEL}\s*+)?to=functions\.(?P<name>[^\s<]{{1,256}}+)\s*+(?:{_CHANNEL})?"
        rf"{_CONTENT_TYPE}<\|message\|>",
        thinking=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer="<|channel|>final<|message|>",
        markup=rf"<\|end\|>|<\|start\|>assistant|{_CHANNEL}{_CONTENT_TYPE}<\|message\|>",
        end_tokens=("<|return|>", "<|call|>"),
    ),
    "deepseek": ChatFormat(
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```"  # noqa: RUF001
        "<｜tool▁call▁end｜>",  # noqa: RUF001
        around_calls=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),  # noqa: RUF001
    ),
}


def known_formats() -> dict[str, ChatFormat]:
    """Plugins' formats come first, so that one can override ours. A broken one is skipped."""
    added = {}
    for name in plugin_names("chat_format"):
        try:
            added[name] = load_plugin("chat_format", name)
        except UsageError as error:
            logging.getLogger("agl").warning("%s", error)
    return added | {name: each for name, each in _BUILT_IN.items() if name not in added}
