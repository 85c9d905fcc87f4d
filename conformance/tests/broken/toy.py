"""A framework of one class, and its kit."""

from openai import AsyncOpenAI, OpenAI


class Clients:
    def __init__(self):
        self.sync, self.async_ = OpenAI(), AsyncOpenAI()


class Bot:
    def __init__(self, clients, name, tool=None):
        self.clients, self.name, self.tool = clients, name, tool

    def ask(self, messages, **options):
        return self.clients.sync.chat.completions.create(model="m", messages=messages, **options)

    def run(self, text):
        messages = [{"role": "user", "content": text}]
        if self.tool:
            tool = {"name": "lookup", "parameters": {"properties": {"key": {"type": "string"}}}}
            reply = self.ask(messages, tools=[{"type": "function", "function": tool}])
            key = reply.choices[0].message.tool_calls[0].function.arguments.split('"')[3]
            messages.append({"role": "tool", "content": self.use(key)})
        return self.ask(messages).choices[0].message.content

    async def run_async(self, text):
        return (await self.clients.async_.responses.create(model="m", input=text)).output_text

    def stream(self, text):
        chunks = self.ask([{"role": "user", "content": text}], stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def use(self, key):
        return self.tool(key)


def connect():
    return Clients()


def answer(clients, text):
    return Bot(clients, "writer").run(text)


def answer_async(clients, text):
    return Bot(clients, "writer").run_async(text)


def stream(clients, text):
    return Bot(clients, "writer").stream(text)


def team(clients, text):
    return Bot(clients, "critic").run(answer(clients, text))


def use_tool(clients, text, lookup):
    return Bot(clients, "writer", lookup).run(text)
