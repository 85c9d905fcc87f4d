"""Runs in vLLM's environment: what its parsers make of each text on standard input."""

import json
import sys

import transformers
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.parser import ParserManager

tools, cases = json.load(sys.stdin)
answers = []
for name, calls_parser, thought_parser, text in cases:
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{sys.argv[1]}/{name}")
    request = ChatCompletionRequest(
        messages=[{"role": "user", "content": "Rain?"}], tools=tools, tool_choice="auto"
    )
    harmony = name == "gptoss"
    kind = ParserManager.get_parser(calls_parser, thought_parser, True, is_harmony=harmony)
    parser = kind(tokenizer, request.tools)
    if harmony:  # it reads the real vocabulary's ids
        ids = get_encoding().encode(text, allowed_special="all")
    else:
        ids = tokenizer.encode(text, add_special_tokens=False)
    thought, words, calls = parser.parse(text, request, True, ids)
    called = [(call.name, json.loads(call.arguments)) for call in calls or ()]
    answers.append((thought and thought.strip(), (words or "").strip(), called))
print(json.dumps(answers))
