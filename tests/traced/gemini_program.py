"""Uses Google's own SDK with no settings at all, as a `--command`."""

import base64
import json
import sys

from google import genai
from google.genai import errors, types
from pydantic import BaseModel


class Place(BaseModel):
    city_name: str
    note: str | None


def weather(city: str) -> str:
    """Says."""
    return f"cold in {city}"


client, task = genai.Client(), json.load(sys.stdin)
ask = client.models.generate_content
config = {"tools": [weather], "system_instruction": "Be brief.", "max_output_tokens": 50}
said = [ask(model="a/b", contents="Where?", config=config).text]

chat = client.chats.create(model="m", config=config)
said.append("".join(chunk.text or "" for chunk in chat.send_message_stream("Where?")))
chat.send_message("And then?")

image = types.Part.from_bytes(data=base64.b64decode(task["png"]), mime_type="image/png")
config = {"response_mime_type": "application/json", "response_schema": Place}
said.append(ask(model="m", contents=[image, "Which?"], config=config).parsed.city_name)
try:
    ask(model="m", contents="?", config={"tools": [{"google_search": {}}]})
except errors.ClientError as error:
    said.append(error.message)
print(json.dumps(said))
